import pytest
from fixtures import AWKWARD, ROOT, run_python
from PIL import Image


@pytest.mark.parametrize(("source", "added"), [([], 96), ([AWKWARD], 23)])
def test_the_demo_ends_in_a_contact_sheet(tmp_path, source, added):
    assert f"{added} added" in run_python(ROOT / "tools/demo.py", *source, "--out", tmp_path)
    with Image.open(tmp_path / "contact_sheet.png") as sheet:
        assert len(sheet.getcolors(1 << 24)) > 200


def test_drawing_never_overwrites_a_file(tmp_path, cli):
    cli("draw", tmp_path / "photos", "--count", 1)
    (tmp_path / "photos/000.txt").write_text("mine")
    assert "has files in it already" in cli("draw", tmp_path / "photos", code=1).stderr
    assert (tmp_path / "photos/000.txt").read_text() == "mine"
