"""Editing in real browsers, by keys."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fixtures import column, photo_lake, write
from lake import servers
from selenium.webdriver import Keys
from view.client import HOSTILE, TOGETHER, run_copied, viewing
from view.editing import COUNT, HOSTILE_ID, Tab, captions, rejected, sample

import packlake
from packlake._view.edit import unsaved

pytestmark = TOGETHER


@pytest.fixture(autouse=True)
def saved_only_when_asked(monkeypatch):
    for name in ("_PAUSE_SECONDS", "_LONGEST_WAIT_SECONDS"):
        monkeypatch.setattr(unsaved, name, 600)


def start(page, client, **state):
    page.client = client
    page.open(**state)
    page.until("!document.querySelector('#toolbar .saved').hidden")


def holding(page, key, *keys):
    page.actions().key_down(key).send_keys(*keys).key_up(key).perform()


def save(page):
    holding(page, Keys.CONTROL, "s")
    page.until("document.querySelector('#toolbar .saved').dataset.state === 'saved'")


def shown(page, selector):
    return page.until(f"document.querySelector({selector!r})?.textContent")


def test_rejecting_singly_by_range_and_all(page, editor, editable):
    version = editable.version
    start(page, editor)
    page.press(Keys.RIGHT, "xx", Keys.RIGHT)
    holding(page, Keys.SHIFT, Keys.RIGHT * 3, Keys.LEFT)
    page.press("x", Keys.LEFT, "x", Keys.LEFT, Keys.LEFT, Keys.LEFT, Keys.ENTER, Keys.RIGHT, "x", "u")
    page.until("document.querySelectorAll('.tile.rejected').length === 4")
    assert page.each(".tile.rejected", "dataset.id") == [sample(n) for n in (0, 1, 3, 5)]
    assert page.state()["id"] == sample(2) and "6 edits not saved yet" in shown(page, "#detail .saved")
    assert editable.version == version
    save(page)
    assert rejected(editable) == [0, 1, 3, 5] and editable.edits()["version"].n_unique() == 1

    page.press(Keys.ESCAPE)
    page.press("]")  # no sample has slipped to the page before
    assert page.ids()[0] == sample(100)
    page.press(Keys.RIGHT, "x", "c")
    assert len(run_copied(shown(page, "#python pre"))) == COUNT + 1 - 5

    page.press(Keys.ESCAPE, "/", "n > 0", Keys.ENTER, Keys.ESCAPE)
    page.press("a", Keys.RIGHT, Keys.SPACE, "x")
    assert "98 samples rejected" in shown(page, ".toast")
    save(page)
    assert sorted(captions(editable)) == [sample(2), HOSTILE_ID]
    page.reload()
    page.press("uu")
    save(page)
    assert rejected(editable) == [0, 1, 3, 5]


def test_typing_goes_on_from_sample_to_sample_and_page_to_page(page, editor, editable):
    editable.annotate(set={"captions": "['one', 'two' || chr(13) || chr(10) || 'lines']"}, where="n = 103")
    editor.version = editable.version
    start(page, editor, id=sample(97))
    page.press("e", ", nat")
    assert shown(page, ".completions").startswith("natural light")
    page.press(Keys.TAB, Keys.ENTER, ", xa", Keys.ENTER, ", ux", Keys.ENTER, ", xé", Keys.ENTER, ", dropped")
    page.until("document.activeElement.value === 'n101, watermark, dropped'")
    page.press(Keys.ESCAPE, Keys.RIGHT, Keys.RIGHT, "e", Keys.TAB, "first", Keys.TAB * 3)
    page.press(Keys.BACKSPACE, "c, d", Keys.TAB, "x", Keys.ENTER)
    assert "does not fit" in shown(page, ".toast")
    page.press(Keys.BACKSPACE, "77", Keys.ENTER)
    save(page)
    texts = [captions(editable)[sample(n)].split(", ")[2:] for n in range(97, 102)]
    assert texts == [["natural light"], ["xa"], ["ux"], ["xé"], []] and not rejected(editable)
    ((first, second), n, tags) = editable.sql("SELECT captions, n, tags FROM samples WHERE key = '103.jpg'").row(0)
    assert (first, second, n, tags) == ("onefirst", "two\r\nlines", 77, ["a", "c", "d"])


def test_tags_duplicates_subset_and_undo_after_a_restart(page, editable):
    before = captions(editable)
    with viewing(editable, edit=True) as client:
        start(page, client, sql="n < 12")
        page.press("t", "ohwx", Keys.TAB, "waterm")
        shown(page, ".completions")
        page.press(Keys.TAB)
        page.until("document.querySelector('.preview:not(.stale) del')")
        assert shown(page, ".preview h3") == "12 of 12 samples will change" and captions(editable) == before
        page.press(Keys.ENTER)
        assert page.each(".tile p")[:2] == ["n0, natural light, ohwx", "n1, ohwx"]
        page.press("d")
        page.until("document.querySelectorAll('.members figure').length === 3")
        assert page.each(".members figure", "dataset.id") == [sample(0), sample(1), sample(2)]
        page.press("1", "u", "2", "a")
        assert "last group" in shown(page, ".members .empty")
        page.press(Keys.ESCAPE, "n", "clean", Keys.ENTER)
        page.until("document.querySelector('.toast').textContent.startsWith('Saved 10 samples')")
    assert rejected(editable) == [0, 2] and len(editable.select("n < 12 AND duplicate_best")) == 10
    assert editable.subset("clean").to_polars()["caption"][0] == "n1, ohwx"

    editable.annotate(set={"caption": "'theirs, ' || caption"}, where="n = 3")
    with viewing(editable, edit=True) as client:
        start(page, client)
        page.press("u")
        assert shown(page, ".edits button:last-child span") == 'Remove "watermark"; add "ohwx"'
        page.press(Keys.DOWN * 4, Keys.ENTER)
        assert "2 left as they are" in shown(page, ".clash h3")
    assert (
        captions(editable)[sample(3)] == "theirs, n3, watermark" and captions(editable)[sample(1)] == before[sample(1)]
    )


def test_a_clash_with_another_tab_is_explained_and_text_stays_text(page, editor, editable):
    other = Tab(editor.port, editor.server.token, editable)
    start(page, editor, id=HOSTILE_ID)
    page.press("e", "<b id=injected>")
    assert shown(page, "#detail .saved") == "1 edit not saved yet"
    theirs = {"kind": "set", "id": HOSTILE_ID, "column": "caption", "seen": [HOSTILE], "value": [HOSTILE + " too"]}
    other.save(other.edit(theirs), other.reject(0))
    page.until("document.querySelector('.tile.rejected')")
    save(page)
    assert "changed meanwhile" in shown(page, ".clash") and captions(editable)[HOSTILE_ID] == HOSTILE + " too"
    assert page.each(".clash dd") == [HOSTILE + " too", HOSTILE + "<b id=injected>"]
    holding(page, Keys.ALT, "y")
    page.press(Keys.ESCAPE, "h")
    assert HOSTILE_ID in shown(page, ".edits button") and captions(editable)[HOSTILE_ID] == HOSTILE + "<b id=injected>"
    assert not page.all("#injected") and page.driver.title != "ran"


def test_a_recipes_results_follow_the_edits(page, tmp_path):
    lake = photo_lake(tmp_path, 4)
    recipe = write(tmp_path, {"r.toml": "lake = 'lake'\nsize = 16\nsql = 'n < 3 ORDER BY n LIMIT 2'"}) / "r.toml"

    def visible(selector, what="textContent"):
        script = (
            f"return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.{what})"
        )
        return page.run(script, selector)

    def cropped():
        return [int(name[-7:-4]) for name in visible(".tile .crop", "closest('.tile').dataset.id")]

    def save_and_follow():
        save(page)
        page.until("!document.querySelector('.outdated, .loading')")

    with viewing(lake, edit=True, recipe=recipe) as client:
        start(page, client, id="photos/000.jpg")
        assert visible(".use [dir]") == ["short 0"] and cropped() == [0, 1]
        page.press("e", ", new")
        holding(page, Keys.CONTROL, Keys.ENTER)
        assert visible(".use") == visible("#stage .crop") == [] and cropped() == [1]
        save_and_follow()
        assert visible(".use [dir]") == ["short 0, new"] and cropped() == [0, 1]

        page.one("[data-edits=n] textarea").send_keys("7")
        holding(page, Keys.CONTROL, Keys.ENTER)
        save_and_follow()
        assert visible(".use") == [] and "does not select it" in visible(".recipe p")[0]
        assert cropped() == [1, 2] and not page.one("#notice").is_displayed()  # 2 has moved up without being edited

        page.press(Keys.ESCAPE)
        page.press(Keys.RIGHT, "xx")
        assert cropped() == []
        save(page)
        assert "No crops are shown" in page.until("document.querySelector('#notice').textContent")
        page.press("u")
        save(page)
        page.until("document.querySelector('#notice').hidden && document.querySelector('.crop')")
        assert cropped() == [2] and [batch["id"] for batch in packlake.Dataset.from_config(recipe)] == [
            ["photos/002.jpg"]
        ]


def test_a_tab_keeps_what_a_lost_viewer_has_not_saved(chromium_page, editable):
    page = chromium_page
    with viewing(editable, edit=True) as client:
        start(page, client)
        client.server.token = "of another run"
        page.press(Keys.RIGHT, "x")
        assert "Not saved" in shown(page, ".messages .trouble") and shown(page, "#toolbar .saved") == "1 edit not saved"
        page.run("localStorage.token = 'of another run'")  # as opening the new address does
        save(page)
    assert rejected(editable) == [0]


def test_an_old_version_cannot_be_edited(chromium_page, editor, editable):
    editable.retag(add="later")
    start(page := chromium_page, editor, version=editor.version)
    page.press(Keys.RIGHT, "x", "e")
    assert page.each(".tile p")[0] == "n0, natural light" and shown(page, "#toolbar .saved") == "All saved"
    assert not page.all(".rejected, #detail[open], #toolbar .keyed:enabled:not([hidden])")


@contextmanager
def other_site():
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<p>Another site")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_another_site_cannot_write_even_with_the_token(page, editor, editable):
    tab = Tab(editor.port, editor.server.token, editable)
    body = {"lake": tab.lake, "version": tab.version, "ids": [], "edits": [tab.reject(0)]}
    with other_site() as address:
        page.driver.get(address)
        script = """const [url, token, body] = arguments;
            const options = { method: "POST", body: JSON.stringify(body), headers: { "X-Packlake-Token": token } };
            const tries = ["cors", "no-cors"].map((mode) => fetch(`${url}?token=${token}`, { ...options, mode }));
            return Promise.allSettled(tries).then((all) => all.map(({ value }) => Boolean(value?.ok)))"""
        assert page.run(script, f"http://127.0.0.1:{tab.port}/edit/sync", tab.token, body) == [False, False]
    assert tab.sync()["unsaved"] == 0 and tab.sync(*body["edits"])["unsaved"] == 1


def test_a_lake_in_object_storage(page, original, s3_url, s3_options, monkeypatch):
    servers.upload(original, s3_url, s3_options)
    for name, option in (("ENDPOINT_URL", "endpoint_url"), ("ACCESS_KEY_ID", "key"), ("SECRET_ACCESS_KEY", "secret")):
        monkeypatch.setenv(f"AWS_{name}", s3_options[option])
    lake = packlake.open(s3_url)
    with viewing(lake, edit=True) as client:
        start(page, client, sql="n < 3")
        page.press(Keys.RIGHT, "xxe", ", remote", Keys.ENTER)
        save(page)
        assert rejected(lake) == [0, 1] and column(lake, "caption")["002.jpg"] == "n2, natural light, remote"
        page.press(Keys.ESCAPE, "uu")
        save(page)
    assert rejected(lake) == [0] and column(lake, "caption")["002.jpg"] == "n2, natural light"
