import runpy
import sys

import pytest
import torch
from fixtures import ROOT, encoded, lake_of, photo_lake, picture
from PIL import Image
from torchvision.transforms.v2 import functional as F

import packlake

pytestmark = pytest.mark.xdist_group("examples")  # one process imports transformers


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


def pretrained(kind, name):
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:There is no caption")
def test_image_embeddings_are_the_models_own(example, tmp_path):
    model, first = pretrained("AutoModel", "facebook/dinov2-small"), picture(0, 224, 224)
    files = {"a.png": encoded(first, "png"), "b.png": 1, "c.jpg": encoded(first.resize((300, 300)))}
    lake, _ = lake_of(tmp_path, files)
    lines = example("embed_images.py", tmp_path / "lake")
    assert lines[0] == "3 computed, 0 done before"
    assert [line.split()[1] for line in lines[1:]] == ["in/a.png", "in/c.jpg", "in/b.png"]
    pixels = F.normalize(F.pil_to_tensor(first) / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    stored = torch.tensor(lake.sql("SELECT embedding FROM samples WHERE key = 'a.png'").item().to_list())
    torch.testing.assert_close(stored, model(pixels[None]).pooler_output[0], atol=1e-3, rtol=1e-3)
    assert example("embed_images.py", tmp_path / "lake")[0] == "0 computed, 3 done before"


@torch.no_grad()
def test_cached_text_embeddings_are_those_of_the_drawn_caption(example, tmp_path):
    name = "google-t5/t5-small"
    tokenizer, model = pretrained("AutoTokenizer", name), pretrained("T5EncoderModel", name)
    lake = photo_lake(tmp_path, 5)
    assert "embeds" in example("cache_text.py", tmp_path / "lake")[-1]
    captions = packlake.Captions(prefix_rate=0.5, dropout=0.3)
    dataset = packlake.Dataset(
        lake.select(), batch_size=5, media=None, captions=captions, variants=2, derived={"t5": name}
    )
    seen = set()
    for batch in packlake.Loader(dataset, epochs=3):
        for caption, embeds, mask in zip(
            batch["caption"], batch["t5"]["embeds"], batch["t5"]["embeds_mask"], strict=True
        ):
            alone = model(**tokenizer([caption], return_tensors="pt")).last_hidden_state[0]
            torch.testing.assert_close(embeds[mask], alone.bfloat16(), atol=0.01, rtol=0.02)
            seen.add(caption)
    assert "" in seen and len(seen) > 5
