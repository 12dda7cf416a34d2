"""The page in real browsers."""

import pytest
from selenium.webdriver import Keys
from view.client import HOSTILE, HOSTILE_COLUMN, HOSTILE_NAME, TOGETHER, run_copied

pytestmark = TOGETHER


def test_sql_filters_and_order_end_in_python_that_selects_the_same(page, lake):
    page.open(sql="n < 8")
    page.press("/", Keys.END, "0", Keys.ENTER)
    assert page.one("#count").text == "80 of 119 samples"
    bars = page.all("[data-column=score] .bars button")
    page.actions().drag_and_drop(bars[2], bars[6]).perform()
    page.until("document.querySelector('[data-column=score].filtered')")
    page.click("[data-column=aspect] .bars button")
    page.click("#sort option[value=n]")
    expected = lake.sql(
        "SELECT id FROM samples WHERE n < 80 AND score BETWEEN 1.5 AND 3.5 AND aspect < 0.78 ORDER BY n DESC"
    )
    page.click("#copy")
    page.until("document.querySelector('#python[open]')")
    page.press(Keys.ESCAPE, "/")
    page.actions().key_down(Keys.CONTROL).send_keys("av").key_up(Keys.CONTROL).perform()
    copied = run_copied(page.each("#sql", "value")[0])
    assert page.ids() == copied["id"].to_list() == expected["id"].to_list() != []

    page.reload()
    assert page.ids() == expected["id"].to_list() and page.each("#sql", "value") == ["n < 80"]
    page.click("#chips button")
    assert len(page.ids()) == 16
    page.driver.back()
    page.until(f"document.querySelectorAll('.tile').length === {len(expected)}")


def test_keys_lead_through_pages_and_samples(page):
    page.open(version="photos")
    page.press(Keys.RIGHT, Keys.DOWN, Keys.UP, Keys.RIGHT, Keys.ENTER)
    assert page.one("#detail-id").text == "photos/001.jpg"
    assert page.each("#facts p") == ["short 1", ("long 1 " + "word " * 40).strip()]
    page.press(Keys.ESCAPE)
    page.until("!location.search.includes('id=')")
    page.press("]")
    assert page.ids() == [f"photos/{n}.jpg" for n in range(100, 110)]
    page.press(Keys.RIGHT, Keys.ENTER)
    page.press(Keys.LEFT)
    assert (page.one("#detail-id").text, page.one("#detail-place").text) == ("photos/099.jpg", "100 of 110")
    page.click("#detail .close")
    page.until("document.activeElement.dataset.id === 'photos/099.jpg'")
    page.click("#version option[value='0']")
    assert page.one(".empty h2").text == "This version has no samples"


def test_bars_and_values_are_chosen_by_pointer_and_keys(page):
    page.open()
    bars = page.all("[data-column=score] .bars button")
    beyond = bars[-1].rect["width"] / 2 + 12
    page.actions().click_and_hold(bars[-5]).move_to_element_with_offset(bars[-1], beyond, 0).release().perform()
    page.settle()
    assert page.each("#chips button") == ["7.5 ≤ score < 10\u2002✕"] and page.one("#count").text.startswith("33 of")
    page.all("[data-column=score] .bars button")[0].send_keys(Keys.ENTER)
    page.settle()
    assert page.one("#count").text.startswith("11 of")
    page.click("#chips button")
    for kind, count in (("video", 4), ("tensor", 5), ("video", 1)):
        choice = page.one(f'[data-key=\'["kind","{kind}"]\']')
        page.run("arguments[0].scrollIntoView({ block: 'center' })", choice)
        page.actions().key_down(Keys.SHIFT).click(choice).key_up(Keys.SHIFT).perform()
        page.settle()
        assert len(page.ids()) == count


def test_what_is_typed_is_run_before_it_is_copied_or_filtered(chromium_page):
    page = chromium_page
    page.open()
    page.press("s", "word")
    assert page.one("#unrun").is_displayed()
    page.click("[data-column=even] .choice")
    assert page.one("#count").text == "55 of 119 samples" and not page.one("#unrun").is_displayed()
    page.press("/", "SELECT id, -n AS minus FROM samples WHERE n < 5")
    page.click("#copy")
    page.until("document.querySelector('#python[open]')")
    assert run_copied(page.each("#python pre")[0])["id"].to_list() == page.ids() and len(page.ids()) == 2
    page.press(Keys.ESCAPE)
    page.click("#sort option[value=minus]")
    assert page.each(".badge.upper") == ["-1", "-3"]


def test_a_table_keeps_its_filters_in_view_and_its_digits(chromium_page):
    page, sql = chromium_page, "SELECT count(*), 5.49999999::DOUBLE, 0.1::FLOAT FROM samples"
    page.open(sql=sql, filters=[{"column": "kind", "values": ["video"]}])
    assert page.each("td") == ["4", "5.49999999", "0.1"]
    page.click("#chips button")
    assert page.each("td")[0] == "119"


def test_a_column_that_is_named_as_a_keyword_is_put_in_quotes(chromium_page):
    page = chromium_page
    page.open(sql="n = 0")
    page.one("#sql").clear()
    page.run("document.querySelector('#columns').open = true")
    page.all("#columns button")[page.each("#columns button span:first-child").index("order")].click()
    page.press(" = 3", Keys.ENTER)
    assert page.ids() == ["photos/003.jpg"]


def test_keys_scroll_a_sample_and_nothing_of_it_stands_under_the_next(page):
    page.resize(1000, 400)
    page.open(sql="n < 3", id="photos/000.jpg")
    page.press(Keys.DOWN)
    assert page.each("#facts", "scrollTop") == [60]
    page.press(Keys.END, Keys.RIGHT)
    assert page.each("#facts", "scrollTop") == [0] and page.each("#facts p")[0] == "short 1"
    page.run("window.fetch = () => new Promise(() => {})")
    page.run("return import('./state.js').then((state) => state.go({ id: 'photos/050.jpg' }))")
    page.until("document.querySelector('#detail-id').textContent === 'photos/050.jpg'")
    assert page.each("#facts, #stage") == ["", ""] and not page.each("#stage img")


def test_text_stays_text(page):
    id = f"odd/{HOSTILE_NAME}.jpg"
    page.open(sql="source = 'odd'", id=id)
    assert HOSTILE in page.each(".tile p") and page.each("#facts p") == [HOSTILE]
    assert HOSTILE_COLUMN in page.each("#facts dt") and HOSTILE_COLUMN in page.each(".histogram h3 span")
    assert page.one("#detail-id").text == id and page.each("#stage img", "naturalWidth") == [64]
    page.click("#detail .close")
    for sql, where in (("SELECT max(caption) FROM samples WHERE source = 'odd'", "td"), ("caption::INT = 1", "#error")):
        page.one("#sql").clear()
        page.one("#sql").send_keys(sql.replace("caption::", "source = 'odd' AND caption::"), Keys.ENTER)
        page.settle()
        assert HOSTILE[:60] in page.each(where)[0]
        assert not page.each("#injected, body script, img[src=x]") and page.driver.title == "lake · packlake"


def test_broken_samples_and_tensors(page):
    page.open(sql="source != 'photos'", id="odd/turned.jpg")
    page.until("document.querySelector('[data-id=\"odd/damaged.jpg\"] .broken')?.title.includes('checksum')")
    page.press(Keys.RIGHT, Keys.RIGHT)
    page.until("document.querySelector('#stage td')")
    assert page.each("#stage td") == ["value", "F32", "[4,6]"]


def test_errors_and_no_matches(chromium_page):
    page = chromium_page
    page.open(sql="scoer > 1")
    assert 'Did you mean "score"?' in page.one("#error").text and not page.one("#copy").is_enabled()
    page.open(sql="SELCT * FROM samples")
    assert page.each("#error pre") == ["  SELCT * FROM samples\n  ^^^^^"]
    page.open(version="gone")
    assert 'no tag "gone"' in page.one("#error").text
    page.open(sql="n > 1000", page=2)
    assert not page.one("#error").is_displayed()
    page.click(".empty button")
    assert page.one("#count").text == "119 samples"


def test_the_crop_is_drawn_where_it_lies(page, recipe_client):
    page.client = recipe_client
    page.open(sql="key IN ('turned.jpg', 'plays.mp4')", id="odd/turned.jpg", epoch=2)
    assert page.each(".left-out .reason") == ["Left out: a video, and clips= is not set"]
    for number, use in enumerate(recipe_client.json("/sample", id="odd/turned.jpg", epoch=2)["recipe"]["uses"]):
        page.click(f".use:nth-of-type({number + 1})")
        box = "getBoundingClientRect().toJSON()"
        (stage,), (drawn,) = page.each("#stage", box), page.each("#stage rect", box)
        scale = stage["height"] / use["resized_height"]  # an upright picture fills the height
        left = stage["x"] + (stage["width"] - scale * use["resized_width"]) / 2
        expected = [
            left + scale * use["left"],
            stage["y"] + scale * use["top"],
            scale * use["width"],
            scale * use["height"],
        ]
        assert [drawn[name] for name in ("x", "y", "width", "height")] == pytest.approx(expected, abs=4)
    assert page.each(".use img", "naturalWidth") == [use["width"]] * (number + 1)


def test_a_narrow_window_and_the_dark_theme(page):
    page.resize(360, 640)
    page.open(sql="n < 12")
    assert page.each("html", "scrollWidth") == [360] and not page.one("#side").is_displayed()
    page.click("#show-side")
    assert page.one(".histogram").is_displayed()
    grounds = set()
    for _ in range(2):
        page.click("#theme")
        grounds.add(page.one("body").value_of_css_property("background-color"))
    assert len(grounds) == 2
