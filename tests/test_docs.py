"""The manual's Python examples run, in the order of their page."""

import re
import shutil

import pytest
from fixtures import AWKWARD, ROOT, photo_lake

import packlake

pytestmark = pytest.mark.filterwarnings("ignore:Each epoch leaves out")


@pytest.mark.parametrize("page", ["README.md", "docs/sql.md", "docs/loading.md", "docs/scale.md", "docs/video.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lake = photo_lake(tmp_path, 8)
    lake.annotate(lake.sql("SELECT id, score AS aesthetic FROM samples"))
    shutil.copy(AWKWARD / "videos/exactly_89_frames.mp4", "clip.mp4")
    steps = []
    names = {"packlake": packlake, "lake": lake, "step": lambda pixels, captions: steps.append(len(captions))}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for block in blocks:
        exec(block.replace('"cuda"', '"cpu"'), names)
    assert blocks and sum(steps) == (30 if page == "README.md" else 0)  # three rows score 5.5, for ten epochs


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
