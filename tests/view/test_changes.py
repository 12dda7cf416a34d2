"""The page while its lake, its files and its recipe change."""

import shutil

import pytest
from fixtures import photo_folder, photo_lake, write
from view.client import TOGETHER, viewing

import packlake

pytestmark = TOGETHER


def test_a_recipe_is_shown_as_a_run_would_read_it_now(chromium_page, tmp_path):
    page, lake = chromium_page, photo_lake(tmp_path, 2)
    recipe = write(tmp_path, {"r.toml": "lake = 'lake'\nsize = 16\nsql = 'rows.sql'", "rows.sql": "true"}) / "r.toml"

    def use():
        return page.each(".use b") + page.each(".use [dir]")

    with viewing(lake, recipe=recipe) as page.client:
        page.open(id="photos/000.jpg")
        assert use() == ["16×16", "short 0"]
        packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "photos", 3))
        lake.annotate(set={"caption": "upper(caption)"})
        page.run("dispatchEvent(new Event('focus'))")
        page.until("document.querySelector('#notice').textContent.includes('the newest is 3')")
        page.reload()
        assert use() == ["16×16", "SHORT 0"] and len(page.ids()) == 3 and not page.each(".left-out")

        write(tmp_path, {"rows.sql": "n < 2"})
        page.run("dispatchEvent(new Event('focus'))")
        page.until("document.querySelector('#notice').textContent.includes('r.toml has changed')")
        page.reload()
        assert page.each(".left-out", "dataset.id") == ["photos/002.jpg"] and not page.one("#notice").is_displayed()

        recipe.write_text("lake = 'lake'\nsize = 24\nversion = 1")
        page.reload()
        assert use() == ["24×24", "short 0"] and "are of version 1" in page.one("#notice").text
        assert page.each(".left-out .reason") == [
            "Left out: the recipe does not select it in version 1, which it reads"
        ]

        recipe.write_text("lake = 'lake'\nsiez = 24")
        page.reload()
        assert use() == [] and not page.each("svg.crop") and 'Did you mean "size"' in page.one("#notice").text


def test_an_address_holds_its_version_until_a_vacuum_takes_it(page, tmp_path):
    lake = photo_lake(tmp_path, 12)
    with viewing(lake) as page.client:
        page.open(sql="n < 9")
        bookmark = page.state()
        assert bookmark == {"sql": "n < 9", "version": "1"}
        lake.delete("n = 0")
        page.reload()
        assert page.state()["version"] == "2" and len(page.ids()) == 8
        page.open(**bookmark)
        page.reload()
        assert len(page.ids()) == 9 and "the newest is 2" in page.one("#notice").text

        page.click("#version option[value='2']")
        lake.vacuum(keep_days=0)
        page.click("#version option[value='1']")
        assert "a vacuum removed it" in page.one("#error").text
        assert page.one("#count").text == "" and not page.each(".tile, .histogram")
        page.until("document.querySelector('#notice button')").click()
        page.until("document.querySelectorAll('.tile').length === 8")


def test_a_version_that_is_vacuumed_while_on_show_says_so(tmp_path):
    lake = photo_lake(tmp_path, 3)
    with viewing(lake) as client:
        client.json("/page")
        lake.delete("n = 0")
        lake.vacuum(keep_days=0)
        assert "no longer has version 1" in client.error("/page", sql="n > 0")


def test_a_lake_that_is_rebuilt_or_loses_a_linked_file_shows_it(page, tmp_path):
    lake = photo_lake(tmp_path, 2)
    with viewing(lake, linked=True) as page.client:
        page.open(sql="n >= 0")
        shutil.rmtree(tmp_path / "lake")
        packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "others", 2, first=5), link=True)
        page.reload()
        assert page.ids() == ["others/005.jpg", "others/006.jpg"] and page.state()["version"] == "1"
        (tmp_path / "others/006.jpg").unlink()
        page.reload()
        page.until("document.querySelector('[data-id=\"others/006.jpg\"] .broken')?.title.includes('is missing')")
        page.click("[data-id='others/006.jpg']")
        assert "is missing" in page.one("#stage").text and not page.each("#stage-tools :is(a, button, input)")


def test_a_lake_on_object_storage_is_shown_and_followed(chromium_page, tmp_path, s3_url, s3_options, monkeypatch):
    page = chromium_page
    for name, value in (("ENDPOINT_URL", "endpoint_url"), ("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret")):
        monkeypatch.setenv(f"AWS_{name}", s3_options[value])
    packlake.ingest(s3_url, photo_folder(tmp_path / "photos", 3))
    lake = packlake.open(s3_url)
    with viewing(lake) as page.client:
        page.open(search="short", id="photos/001.jpg")
        assert page.each("#stage img", "naturalWidth") == [48] and len(page.ids()) == 3
        lake.delete("n = 0")
        page.run("dispatchEvent(new Event('focus'))")
        page.until("document.querySelector('#notice').textContent.includes('the newest is 2')")
        page.reload()
        assert page.ids() == ["photos/001.jpg", "photos/002.jpg"]


@pytest.mark.parametrize("opened", [False, True])
def test_following_a_version_keeps_the_place(chromium_page, tmp_path, opened):
    page, lake = chromium_page, photo_lake(tmp_path, 30)
    with viewing(lake) as page.client:
        page.open(**({"id": "photos/029.jpg"} if opened else {}))
        page.run("document.querySelector('.tile:last-child').focus()")
        page.settle()
        before = page.each("#results", "scrollTop"), page.each(".tile:last-child img", "src")
        lake.annotate(set={"caption": "upper(caption)"})
        page.run("return import('./state.js').then((state) => state.follow(2))")
        page.settle()
        assert page.each(".tile p")[-1] == "SHORT 29" and not page.one("#notice").is_displayed()
        if opened:
            assert page.each("#facts p")[0] == "SHORT 29"
        else:
            assert (page.each("#results", "scrollTop"), page.each(":focus img", "src")) == before
