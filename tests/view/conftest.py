import os
from contextlib import ExitStack, closing
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from fixtures import damage, encoded, photo_folder, picture, write
from PIL import Image
from video_fixtures import encode_animation, encode_video, grey_frames
from view.client import HOSTILE, HOSTILE_COLUMN, HOSTILE_NAME, viewing
from view.editing import editable, editor, original  # noqa: F401 (fixtures)
from view.page import SIZE, Page, tools

import packlake
from packlake._lake.browse.bounded import QueryLimits
from packlake._view import viewer


@pytest.fixture(scope="module", autouse=True)
def shared_query_processes(tmp_path_factory):
    """Lets a file's viewers with the usual limits share their query processes, which take a second each to start."""
    runner_class, environment = viewer.QueryRunner, _storage_environment()
    shared = runner_class(tmp_path_factory.mktemp("queries"), QueryLimits())
    lent = SimpleNamespace(prepare=lambda: None, run=shared.run, close=lambda: None)

    def runner(folder, limits):
        # A process keeps the environment that it started with, and without a test's endpoint it would address Amazon.
        is_usual = limits == QueryLimits() and _storage_environment() == environment
        return lent if is_usual else runner_class(folder, limits)

    with closing(shared), pytest.MonkeyPatch.context() as patch:
        patch.setattr(viewer, "QueryRunner", runner)
        yield


def _storage_environment():
    return {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "PACKLAKE_"))}


@pytest.fixture(scope="session")
def lake(tmp_path_factory):
    """110 photos, tagged "photos"; then one of everything else. Tests must not change it."""
    folder = tmp_path_factory.mktemp("viewed")
    packlake.ingest(folder / "lake", photo_folder(folder / "photos", 110))
    lake = packlake.open(folder / "lake")
    lake.tag("photos")
    turned = Image.Exif()
    turned[0x112] = 6
    files = {
        f"{HOSTILE_NAME}.jpg": encoded(picture(200)) + HOSTILE.encode(),
        f"{HOSTILE_NAME}.txt": HOSTILE,
        f"{HOSTILE_NAME}.json": {HOSTILE_COLUMN: 3},
        "turned.jpg": encoded(picture(201, 900, 600), exif=turned),
        "turned.json": {HOSTILE_COLUMN: 5},
        "clear.png": encoded(Image.merge("RGBA", [*picture(202).split(), picture(203).convert("L")]), "png"),
        "damaged.jpg": 204,
        "plays.mp4": encode_video(grey_frames(100)),
        "converted.ts": encode_video(grey_frames(110), container="ts", fps=8),
        "unknown_codec.mp4": encode_video(grey_frames(25), codec="mpeg4"),
        "animated.gif": encode_animation(grey_frames(10, 33, 21), "gif"),
    }
    masks = write(folder / "masks", {"turned.png": encoded(picture(205, 60, 90).convert("L"), "png")})
    odd = write(folder / "odd", files)
    packlake.ingest(folder / "lake", odd, attach={"mask": masks}, animations=True)
    packlake.ingest(folder / "lake", [{"key": "latent", "latent": np.zeros((4, 6), np.float32)}], source="tensors")
    lake.annotate(set={"narrow": "(n / 10)::FLOAT", "likes": "if(n = 7, 90000, n % 5)", "even": "n % 2 = 0"})
    lake.annotate(set={"odds": "CASE n WHEN 1 THEN 'nan' WHEN 2 THEN 'inf' ELSE -n / 7 END::DOUBLE", "order": "n"})
    damage(folder / "lake", "odd/damaged.jpg")
    return lake


@pytest.fixture(scope="module")
def client(lake):
    with viewing(lake) as client:
        yield client


@pytest.fixture(scope="session")
def browsers():
    """Gives a browser by name. Each starts when it is first wanted, and serves all tests."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(tools.browser(name, *SIZE)))


def _page_in(name, browsers, client):
    if not tools.find(name):
        pytest.skip(f"{name} and {tools.PROGRAMS[name][1]} are not on PATH")
    page = Page(browsers(name), client)
    yield page
    errors = page.errors + tools.take_errors(page.driver)
    if page.run("return [innerWidth, innerHeight]") != list(SIZE):
        page.resize(*SIZE)
    page.driver.get("about:blank")  # or a video would play on through other tests
    assert errors == []


@pytest.fixture(params=["chromium", "firefox"])
def page(request, browsers, client):
    """The page in each browser. A script's error, or a breach of the content policy, fails the test."""
    yield from _page_in(request.param, browsers, client)


@pytest.fixture
def chromium_page(browsers, client):
    """The page in one browser, for tests of what does not depend on it."""
    yield from _page_in("chromium", browsers, client)


@pytest.fixture(scope="session")
def recipe(lake, tmp_path_factory):
    text = f"""
        lake = '{lake._storage.root}'
        buckets = {{ size = 48, step = 8, upscale = false }}
        crop = "random"
        flip = true
        seed = 3
        variants = 5
        batch_size = 7
        remainder = "drop"
        captions = {{ weights = {{ caption = 1, caption_long = 1 }}, dropout = 0.2 }}

        [[mix]]
        sql = "n < 30 OR key IN ('plays.mp4', 'turned.jpg')"
        repeat = 2

        [[mix]]
        sql = "n BETWEEN 25 AND 80"
        repeat = 0.5

        [[mix]]
        sql = "key = 'converted.ts'"
        clips = {{ frames = 9, window = "uniform", count = 4 }}
        size = 32
        batch_size = 2
    """
    return write(tmp_path_factory.mktemp("recipe"), {"recipe.toml": text}) / "recipe.toml"


@pytest.fixture(scope="module")
def recipe_client(lake, recipe):
    with ExitStack() as stack:
        with pytest.warns(match="leaves out|no caption"):
            client = stack.enter_context(viewing(lake, recipe=recipe))
        yield client
