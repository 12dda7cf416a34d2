"""The manual's shell and Python examples run, in the order of their page, and it leaves no command out."""

import glob
import re
import shlex
import shutil
import sys

import polars
import pytest
from fixtures import AWKWARD, ROOT, photo_folder, write
from layout_fixtures import archive, jpeg
from model_fixtures import tiny_clip

import packlake
from packlake import _cli

pytestmark = pytest.mark.filterwarnings(
    "ignore:Each epoch leaves out", "ignore:There is no caption", "ignore:The dataset has changed"
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"```(sh|python|toml)\n(.*?)```", re.DOTALL)
# What a test machine lacks, and what stands in for it. Ray, S3, torchrun and the viewer have tests of their own.
STAND_INS = {
    r"\bcuda\b": "cpu",
    r"s3://bucket/": "",
    r" --ray \S+| --gpus \S+|torchrun .* -m ": "",
    r"facebook/dinov2-small|google/siglip[\w-]+": "tiny-clip",
    r"split_duplicate_group, 0.1": "split_duplicate_group, 1",  # a tenth of so few groups is none
    r"00099": "00001",
    r"\b(256|512)\b": "50",  # the photos here are small
}
MODELS = """
import torch
def score(batch): return {"light": batch["pixels"].flatten(1).mean(1)}
class Vae:
    def __call__(self, batch): return {"latents": batch["pixels"][..., ::8, ::8].bfloat16()}
class T5:
    def __call__(self, batch): return {"embeds": [torch.ones(1 + len(text), 2) for text in batch["caption"]]}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with all the files that the examples name."""
    folder = tmp_path_factory.mktemp("project")
    photo_folder(folder / "photos", 8)
    video = (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes()
    files = {f"shards/{n:05}.tar": archive({f"{n}.jpg": jpeg(n), f"{n}.txt": b"in a shard"}) for n in range(2)}
    files |= {"clip.mp4": video, "clips/a.mp4": video, "data/a.jpg": 0, "clips.csv": "path,caption\nclip.mp4,a clip\n"}
    files |= {"scores.csv": "key,aesthetic\n007.jpg,7.5\n", "bad.csv": "id\nphotos/002.jpg\n", "models.py": MODELS}
    files["shots.csv"] = "path,start,end\nclip.mp4,0,1.5\n"
    files |= dict.fromkeys(["recipe.toml", "train.toml"], 'lake = "lake"\nbuckets = 64\n')
    files["dataset.toml"] = "[[datasets]]\nimage_directory = 'mine'\ncaption_extension = '.txt'\nresolution = 64\n"
    shutil.copytree(ROOT / "sql", folder / "sql")
    return write(folder, files | {"mine/a.jpg": 1, "mine/a.txt": "mine"})


@pytest.fixture(autouse=True)
def without_an_earlier_pages_models():
    sys.modules.pop("models", None)
    yield
    sys.modules.pop("models", None)


def commands_in(text):
    for line in text.splitlines():
        if line.strip().startswith("packlake "):
            yield shlex.split(line, comments=True)[1:]


def parse(name, *arguments):
    _cli.main.commands[name].make_context(name, list(arguments))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples(page, project, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project")
    packlake.ingest("lake", "photos")
    packlake.open("lake").annotate(set={"aesthetic": "score", "old_score": "score"})
    if page.name == "switching.md":
        (tmp_path / "project/recipe.toml").unlink()
    if page.name == "embeddings.md":
        tiny_clip("tiny-clip")
    steps = []
    names = {"packlake": packlake, "polars": polars, "lake": packlake.open("lake")}
    names["step"] = lambda pixels, captions: steps.append(len(captions))
    for kind, text in BLOCK.findall(page.read_text()):
        for arguments in commands_in(text) if kind == "sh" else ():
            parse(*arguments)
        for pattern, stand_in in STAND_INS.items():
            text = re.sub(pattern, stand_in, text)
        if kind == "python":
            exec(text, names)
        for arguments in commands_in(text) if kind == "sh" else ():
            if arguments[0] != "view":
                cli(*(path for one in arguments for path in sorted(glob.glob(one)) or [one]), input="y\n")
    assert sum(steps) == (30 if page.name == "README.md" else 0)  # three rows score 5.5, for ten epochs


@pytest.mark.parametrize("name", sorted(_cli.main.commands))
def test_every_command_and_flag_is_documented(cli, name):
    examples = list(commands_in(cli(name, "--help").stdout.partition("Example")[2]))
    assert examples[0][0] == name
    for arguments in examples:
        parse(*arguments)
    assert re.search(rf"^  {name} ", cli("--help").stdout, re.MULTILINE)
    assert f"| `{name} " in (ROOT / "docs/cli.md").read_text()
    manual = "".join(page.read_text() for page in PAGES)
    for option in _cli.main.commands[name].params:
        assert any(spelling in manual for spelling in option.opts + option.secondary_opts) or option.opts[0][0] != "-"


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{page.name}: {target}#{anchor}"
