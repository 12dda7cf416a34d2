"""Saved runs and cache keys rest on every draw. The first release stored these epochs; they are never made again."""

import gzip
import json
import shutil

import numpy as np
import pytest
from fixtures import ROOT, damage
from reference_epochs import DAMAGED, datasets, record

import packlake

STORED = ROOT / "tests/data/format1/reference"
EPOCHS = json.loads(gzip.decompress((STORED / "epochs.json.gz").read_bytes()))


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    path = shutil.copytree(STORED / "lake", tmp_path_factory.mktemp("reference") / "lake")
    damage(path, DAMAGED)
    return packlake.open(path)


def check(name, batches):
    described, pictures = zip(*map(record, batches), strict=True)
    assert json.loads(json.dumps(described)) == EPOCHS[name]
    with np.load(STORED / "pictures.npz") as stored:
        assert np.abs(np.concatenate(pictures).astype(int) - stored[name]).max(initial=0) <= 3


@pytest.mark.parametrize("name", EPOCHS)
def test_the_loader_gives_the_stored_epochs(lake, name):
    check(name, packlake.Loader(datasets(lake)[name](), epochs=2))


@pytest.mark.parametrize("name", EPOCHS)
def test_each_stored_position_gives_its_batch(lake, name):
    dataset = datasets(lake)[name]()
    check(name, (dataset.batch_at(batch["position"]) for batch in EPOCHS[name]))


def test_the_stored_epochs_hold_a_stand_in():
    assert any(True in batch["failed"][1] for batch in EPOCHS["columns"])
