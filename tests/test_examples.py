import runpy
import sys

import pytest
import torch
from fixtures import ROOT
from PIL import Image


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs one in this process, and returns the lines that it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the other core runs other tests
    yield run
    torch.set_num_threads(threads)


def test_text_to_image_learns_and_resumes_exactly(example, photos, tmp_path):
    def train(folder, steps):
        lines = example(
            "text_to_image.py", photos._storage.root, tmp_path / folder, "--steps", steps, "--save-every", 11
        )
        return [line for line in lines if line.startswith("step ")]

    whole = train("whole", 44)
    losses = [float(line.split()[-1]) for line in whole]
    assert len(losses) == 4 and losses[-1] < 0.7 * losses[0]
    assert train("halves", 22) + train("halves", 44) == whole
    assert Image.open(tmp_path / "whole/drawn.png").tobytes() == Image.open(tmp_path / "halves/drawn.png").tobytes()
