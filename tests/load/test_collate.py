"""`Dataset(collate=…)`."""

import json
import threading
from collections import UserDict, namedtuple
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
from batches import plain
from fixtures import write
from torch.utils.data import DataLoader

from packlake import Dataset, Loader, PacklakeError


def noised(batch):
    lengths = torch.tensor(list(map(len, batch.pop("caption"))))
    return batch.pop("pixels") + torch.randn(1), lengths, batch.pop("id")


def dataset_of(photos, collate=noised, **options):
    return Dataset(photos.select(), batch_size=6, size=8, collate=collate, **options)


def test_every_reader_gives_the_same_tuples_and_leaves_the_models_generator_alone(photos):
    before, expected = torch.get_rng_state(), list(dataset_of(photos))
    noises = set()
    for (pixels, lengths, names), batch in zip(expected, dataset_of(photos, None), strict=True):
        assert names == batch["id"] and lengths.tolist() == list(map(len, batch["caption"]))
        noises.add(round(float((pixels - batch["pixels"]).mean()), 4))
    assert len(noises) == 7
    for options in ({"threads": 3}, {"processes": 2}):
        assert plain(list(Loader(dataset_of(photos), **options))) == plain(expected)
    assert plain(dataset_of(photos)[3]) == plain(expected[3])
    assert torch.equal(torch.get_rng_state(), before)
    assert plain(list(DataLoader(dataset_of(photos), batch_size=None, num_workers=2))) == plain(expected)


def test_it_runs_ahead_of_the_loop_in_order_on_one_other_thread(photos):
    calls, second_is_made = [], threading.Event()

    def note(batch):
        calls.append((threading.get_ident(), batch["id"]))
        if len(calls) == 2:
            second_is_made.set()
        return batch["id"]

    names = [names for names in Loader(dataset_of(photos, note), threads=3) if second_is_made.wait(60)]
    assert names == [names for _, names in calls] and len(names) == 7
    (thread,) = {thread for thread, _ in calls}
    assert thread != threading.get_ident()


def test_tuples_resume_and_replay(photos):
    loader = Loader(dataset_of(photos), epochs=2)
    batches = iter(loader)
    assert loader.position is None
    *_, third = islice(batches, 3)
    state, position = json.loads(json.dumps([loader.state_dict(), loader.position]))
    resumed = Loader(dataset_of(photos), epochs=2)
    resumed.load_state_dict(state)
    assert plain(list(resumed)) == plain(list(batches))
    assert plain(resumed.dataset.batch_at(position)) == plain(third)


def test_it_gets_finished_pixels_on_the_device_and_what_it_adds_goes_there_too(photos):
    pair = namedtuple("Pair", "first second")

    @dataclass(frozen=True)
    class Result:
        value: object

    def wrap(batch):
        assert (batch["pixels"].device.type, batch["pixels"].dtype) == ("meta", torch.float32)
        return Result(pair(UserDict(ids=torch.ones(2)), ("text", [torch.ones(1)])))

    first, second = next(iter(Loader(dataset_of(photos, wrap), device="meta"))).value
    assert isinstance(first, UserDict) and first["ids"].is_meta and second[1][0].is_meta and second[0] == "text"


@pytest.mark.parametrize("reader", [iter, Loader])
def test_an_error_names_the_batch_and_loses_none(photos, reader):
    expected, faults = [batch["id"] for batch in dataset_of(photos, None)], [KeyError("tokens")]

    def fails_once(batch):
        if batch["id"] == expected[2] and faults:
            raise faults.pop()
        return batch["id"]

    batches, seen = reader(dataset_of(photos, fails_once)), []
    with pytest.raises(KeyError, match="tokens") as caught:
        seen.extend(batches)
    assert f'collate function raised this for the batch of "{expected[2][0]}"' in caught.value.__notes__[0]
    assert len(seen) == 2 and seen + list(batches) == expected


@pytest.mark.parametrize("reader", [iter, Loader])
@pytest.mark.parametrize(
    ("collate", "message"), [(lambda _: None, "returned None"), (lambda _: next(iter(())), "Stop")]
)
def test_it_cannot_end_a_pass_early(photos, reader, collate, message):
    with pytest.raises(PacklakeError, match=message):
        list(reader(dataset_of(photos, collate)))


def test_recipes_take_it_as_an_argument_and_wrong_uses_are_refused(photos, tmp_path):
    text = f"lake = '{photos._storage.root}'\nsize = 8\nbatch_size = 6\n"
    write(tmp_path, {"good.toml": text, "bad.toml": text + "collate = 'noised'"})
    assert plain(list(Dataset.from_config(tmp_path / "good.toml", collate=noised))) == plain(list(dataset_of(photos)))
    with pytest.raises(PacklakeError, match="collate=fn"):
        Dataset.from_config(tmp_path / "bad.toml")
    with pytest.raises(PacklakeError, match="must be a function"):
        dataset_of(photos, "pad")
    with pytest.raises(PacklakeError, match="collate_fn"):
        Dataset(photos.select(), batch_size=None, size=8, collate=noised)
