"""The manual's examples run, its site builds, its links lead somewhere, and its reference is whole and current."""

import glob
import inspect
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import polars
import pytest
import torch
from fixtures import AWKWARD, ROOT, encoded, lake_of, photo_folder, picture, run_python, write
from layout_fixtures import archive, jpeg, samples_of
from model_fixtures import tiny_clip

import packlake
from packlake import _cli
from packlake._ingest.layouts.folders import registry
from packlake._load.stages import batch

pytestmark = pytest.mark.filterwarnings(
    "ignore:Each epoch leaves out", "ignore:There is no caption", "ignore:The dataset has changed"
)

README, DOCS = ROOT / "README.md", ROOT / "docs"
TUTORIAL, EXTENDING = DOCS / "tutorial.md", DOCS / "reference/extending.md"
PAGES = {page: page.read_text("utf-8") for page in [README, *sorted(DOCS.rglob("*.md"))]}
GENERATED = {page for page, text in PAGES.items() if "<!-- Made from the code" in text}
BLOCK = re.compile(r"```(sh|python|toml)\n(.*?)```", re.DOTALL)
# What a test lacks, and what stands in for it. Ray, S3, torchrun and the viewer have tests of their own.
STAND_INS = {
    r"\bcuda\b": "cpu",
    r"s3://bucket/": "",
    r" --ray \S+| --gpus \S+|torchrun .* -m ": "",
    r"facebook/dinov2-small|google/siglip[\w-]+": "tiny-clip",
    r"split_duplicate_group, 0.1": "split_duplicate_group, 1",  # a tenth of so few groups is none
    r"00099": "00001",
    r"\b(256|512)\b": "50",  # the photos here are small
    r"packlake draw photos": "packlake draw photos --count 6",
}
MKDOCS = "from mkdocs.__main__ import cli; cli()"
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


def with_stand_ins(text, stand_ins):
    for pattern, stand_in in stand_ins.items():
        text = re.sub(pattern, stand_in, text)
    return text


def run_examples(page, cli, names):
    """Run a page's Python and its packlake commands, in order. Those with a stand-in are also parsed as they stand."""
    for kind, text in BLOCK.findall(PAGES[page]):
        if kind == "python":
            exec(with_stand_ins(text, STAND_INS), names)
        elif kind == "sh":
            for arguments in commands_in(text):
                parse(*arguments)
            for arguments in commands_in(with_stand_ins(text, STAND_INS)):
                if arguments[0] != "view":
                    cli(*(path for word in arguments for path in sorted(glob.glob(word)) or [word]), input="y\n")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(PAGES[page]) and page not in {README, TUTORIAL, EXTENDING, *GENERATED}],
    ids=lambda page: page.name,
)
def test_examples(page, project, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.syspath_prepend(tmp_path / "project")
    packlake.ingest("lake", "photos")
    packlake.open("lake").annotate(set={"aesthetic": "score", "old_score": "score"})
    if page.name == "switching.md":
        Path("recipe.toml").unlink()
    if "packlake embed" in PAGES[page]:
        tiny_clip("tiny-clip")
    run_examples(page, cli, {"packlake": packlake, "polars": polars, "lake": packlake.open("lake")})


def test_the_readme_works_in_an_empty_folder(tmp_path, monkeypatch, cli, capsys):
    monkeypatch.chdir(tmp_path)
    run_examples(README, cli, {})
    assert capsys.readouterr().out.count("torch.Size") >= 2


def test_the_tutorial_resumes_to_the_losses_of_an_unbroken_run(tmp_path, monkeypatch, cli, capsys):
    shorter = {r"draw photos": "draw photos --count 12", r"% 25": "% 2", r"py 50": "py 4", r"py 100": "py 8"}
    monkeypatch.chdir(tmp_path)
    runs = []
    for kind, text in BLOCK.findall(with_stand_ins(PAGES[TUTORIAL], shorter)):
        if kind != "sh":
            Path(re.match(r"# (\S+)\n", text)[1]).write_text(text)
            continue
        for program, *arguments in map(shlex.split, text.splitlines()):
            if program == "python":
                monkeypatch.setattr(sys, "argv", arguments)
                with torch.random.fork_rng(devices=[]):
                    runpy.run_path(arguments[0])
                runs.append(capsys.readouterr().out.splitlines())
            elif program == "rm":
                Path(*arguments).unlink()
            else:
                (parse if arguments[0] == "view" else cli)(*arguments)
    first, (notice, *second), unbroken = runs
    assert notice == "Resuming after step 4" and first + second == unbroken and len(unbroken) == 4
    assert Path("preview.png").exists() and Path("result.png").exists()


def test_the_layout_and_the_decoder_for_contributors_work(tmp_path, monkeypatch):
    names = {}
    run_examples(EXTENDING, None, names)
    monkeypatch.setattr(registry, "FOLDER_LAYOUTS", [SimpleNamespace(**names)])
    found, _ = samples_of(write(tmp_path / "listed", {"a.jpg": 1, "labels.lst": "a.jpg=a cat"}))
    assert found == {"a.jpg": {"media": jpeg(1), "caption": "a cat"}}

    lake, _ = lake_of(tmp_path, {"a.webp": encoded(picture(1), "webp")})
    dataset = packlake.Dataset(lake.select(), size=32)
    usual = dataset[0]["pixels"]
    monkeypatch.setattr(batch, "CPU_DECODERS", (names["WEBP"],))
    assert torch.equal(dataset[0]["pixels"], usual)


@pytest.mark.parametrize("name", sorted(_cli.main.commands))
def test_a_command_has_examples_that_parse_and_an_entry_with_all_flags(cli, name):
    examples = list(commands_in(cli(name, "--help").stdout.partition("Example")[2]))
    assert examples[0][0] == name
    for arguments in examples:
        parse(*arguments)
    entry = entries_of("commands.md")[name]
    for option in _cli.main.commands[name].params:
        assert all(flag in entry for flag in option.opts + option.secondary_opts if flag.startswith("-"))


def entries_of(*pages):
    """Return the text under each heading of some pages of the reference."""
    text = "".join(PAGES[DOCS / "reference" / page] for page in pages)
    return dict(re.findall(r"^###? `?([^`\n]+)`?\n(.*?)(?=^##|\Z)", text, re.MULTILINE | re.DOTALL))


def test_the_reference_is_current():
    made = runpy.run_path(ROOT / "tools/reference.py")["pages"]()
    assert made == {page.name: PAGES[page] for page in GENERATED}, "Run `make reference`."


def test_the_reference_has_every_public_name_method_argument_and_result():
    """The tool reads the source. This asks the running objects."""
    entries = entries_of("lake.md", "preparing.md", "loading.md", "reports.md")
    public = {name: getattr(packlake, name) for name in packlake.__all__}
    for owner, cls in [(name, thing) for name, thing in public.items() if inspect.isclass(thing)]:
        for name, member in inspect.getmembers(cls):
            function = member.fget if isinstance(member, property) else member
            if (
                inspect.isroutine(function)
                and name[0] != "_"
                and "packlake" in (inspect.getmodule(function) or sys).__name__
            ):
                public[f"{owner}.{name}"] = function
    assert {"Lake.select", "Lake.embed", "Loader.position", "Dataset.from_config"} <= public.keys() <= entries.keys()
    for name in public.keys() - {"Lake", "Selection", "PacklakeError"}:  # users call no constructor of these
        signature = inspect.signature(public[name])
        assert all(f"- `{argument}`: " in entries[name] for argument in signature.parameters.keys() - {"self"}), name
        assert set(re.findall(r"\w+Report|Explanation|Mix", str(signature.return_annotation))) <= entries.keys()


def test_the_reference_has_every_column_macro_and_key_of_a_batch(tmp_path):
    video = (AWKWARD / "videos/exactly_89_frames.mp4").read_bytes()
    lake, _ = lake_of(tmp_path, {"train/cat/a.jpg": 1, "train/cat/a.txt": "a cat", "train/dog/b.mp4": video})
    lake.shots()
    lake.dedupe()
    entries = entries_of("sql.md", "loading.md")

    def listed(*titles):
        return {name for title in titles for name in re.findall(r"^- `(\w+)`", entries[title], re.MULTILINE)}

    assert set(lake.sql("FROM samples").columns) <= listed(*(title for title in entries if "olumns" in title))
    macros = lake.sql(
        "SELECT function_name FROM duckdb_functions() WHERE macro_definition IS NOT NULL AND NOT internal"
    )
    assert {"holdout", "subset"} <= {name for name in macros["function_name"] if name[0] != "_"} <= entries.keys()
    settings = {"size": 32, "crop": "pad", "clips": packlake.Clips([1, 5], audio=8000)}
    loader = packlake.Loader(packlake.Dataset(lake.select(), batch_size=packlake.Tokens(64, patch=16), **settings))
    assert next(iter(loader)).keys() <= listed("Dataset") and loader.stats().keys() == listed("Loader.stats")


def test_the_site_builds_and_loads_nothing_from_elsewhere(tmp_path):
    """The build is strict: it fails for a broken link or anchor, and for a page that the navigation lacks."""
    run_python(MKDOCS, "build", "--config-file", ROOT / "mkdocs.yml", "--site-dir", tmp_path)
    html = (tmp_path / "tutorial.html").read_text("utf-8")
    assert "pictures/result.png" in html and not re.search(r'<(script|link|img)[^>]*"(https?:)?//', html)


def test_links_and_paths_lead_somewhere_in_the_plain_files():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page, text in (PAGES | {ROOT / "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8")}).items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {target}#{anchor}")
        paths = re.findall(r"[` ]((?:packlake|tests|tools|benchmarks|examples)/[\w/.]*[\w/])", text)
        broken += [f"{page.name}: {path}" for path in paths if page in PAGES and not (ROOT / path).exists()]
    assert not broken
    listed = {DOCS / target for target in re.findall(r"\]\(([^)#]+)", PAGES[DOCS / "README.md"])}
    assert PAGES.keys() - listed == {README, DOCS / "README.md"}


def test_the_readmes_rates_are_those_of_the_figures():
    rows = re.findall(r"^\| \**(\w+)[^|]*\| \**([\d.]+), ([\d.]+)", PAGES[README], re.MULTILINE)
    assert len(rows) == 4
    for name, web, camera in rows:
        assert f"| {name.lower()} | {web} | {camera} |" in PAGES[DOCS / "performance.md"]
