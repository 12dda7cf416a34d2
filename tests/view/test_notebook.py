import io
from base64 import b64decode
from html.parser import HTMLParser

from PIL import Image
from view.client import HOSTILE, HOSTILE_COLUMN, TOGETHER

import packlake

pytestmark = TOGETHER


class Shown(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.text, self.sizes = "", []
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, attributes):
        assert tag in ("div", "span", "b", "pre", "img")
        assert {name for name, _ in attributes} <= {"style", "class", "title", "src", "alt"}
        if tag == "img":
            self.sizes.append(Image.open(io.BytesIO(b64decode(dict(attributes)["src"].partition(",")[2]))).size)

    def handle_data(self, data):
        self.text += data


def test_a_lake_shows_its_totals_and_some_samples(lake):
    shown = Shown(lake)
    assert (
        "119 samples: 114 images, 4 videos, 1 tensor" in shown.text
        and "photos (110), odd (8), tensors (1)" in shown.text
    )
    assert f"{HOSTILE_COLUMN} (integer)" in shown.text and len(shown.sizes) >= 10


def test_a_selection_shows_its_own_rows_as_text(lake):
    sql = "source != 'photos' /* <script> */"
    shown = Shown(lake.select(sql))
    assert sql in shown.text and HOSTILE in shown.text and "9 samples: 4 images, 4 videos, 1 tensor" in shown.text
    assert "do not match their checksum" in shown.text
    assert len(shown.sizes) == 7 and (85, 128) in shown.sizes  # turned upright


def test_nothing_to_show(lake):
    for empty in (lake.select("false"), packlake.open(lake._storage.root, version=0)):
        assert "0 samples" in Shown(empty).text


def test_a_huge_lake_is_not_counted(lake, monkeypatch):
    monkeypatch.setattr("packlake._lake.show.notebook._COUNTED_ROWS", 50)
    for thing, count in ((lake, "119 rows in its index"), (lake.select("n < 60"), "60 samples")):
        shown = Shown(thing)
        assert count in shown.text and "Sources" not in shown.text and shown.sizes
