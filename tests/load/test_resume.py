import json
import multiprocessing
from itertools import islice

import pytest
from batches import all_ids, ids, plain
from fixtures import photo_folder, photo_lake
from torchdata.stateful_dataloader import StatefulDataLoader

import packlake
from packlake import Buckets, Captions, Dataset, Loader, PacklakeError, mix
from packlake._load.stages import read as reading

RANDOM = {
    "size": Buckets(32),
    "crop": "random",
    "flip": True,
    "captions": Captions(["caption", "caption_long"], prefix_rate=0.5),
}


def dataset(selection, **options):
    return Dataset(selection, **{"batch_size": 3} | RANDOM | options)


def saved_after(loader, steps):
    return list(islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))


def resumed(dataset, state, **options):
    loader = Loader(dataset, **options)
    loader.load_state_dict(state)
    return loader


def test_a_resume_at_every_step_continues_bit_for_bit(photos):
    parts = mix([(photos.select("n < 9"), 1), (photos.select("n >= 37"), 1)])
    loader = Loader(dataset(parts), epochs=2)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(plain(batch))
        states.append(json.loads(json.dumps(loader.state_dict())))
    assert len(batches) == len(loader) and len(json.dumps(states[-1])) < 1500
    for done, state in enumerate(states):
        assert plain(list(resumed(dataset(parts), state, epochs=2, threads=1 + done % 3))) == batches[done:]


def test_a_loop_over_set_epoch_resumes_at_every_step(photos):
    def train(loader, first_epoch):
        for epoch in range(first_epoch, 3):
            loader.set_epoch(epoch)
            for batch in loader:
                yield epoch, loader.state_dict(), batch["id"]

    selection = photos.select("n < 6")
    whole = list(train(Loader(dataset(selection)), 0))
    for done, (epoch, state, _) in enumerate(whole, 1):
        assert [step[2] for step in train(resumed(dataset(selection), state), epoch)] == [
            step[2] for step in whole[done:]
        ]


@pytest.mark.parametrize(("before", "after"), [((3, 2), (2, 5)), ((1, 4), (4, 1)), ((2, 3), (5, 3))])
def test_other_ranks_and_batch_sizes_repeat_and_miss_nothing(photos, before, after):
    def ranks(world_size, batch_size, **options):
        return [
            dataset(photos.select(), rank=r, world_size=world_size, batch_size=batch_size, **options)
            for r in range(world_size)
        ]

    early, states = zip(*(saved_after(Loader(one), 3) for one in ranks(*before)), strict=True)
    assert all(state == states[0] for state in states)
    late = [list(resumed(one, states[0])) for one in ranks(*after, same_bucket=after[0] == 5)]
    assert sorted(ids(batch for batches in (*early, *late) for batch in batches)) == all_ids(photos.select())


def test_skipped_media_is_not_read(photos, monkeypatch):
    early, state = saved_after(Loader(dataset(photos.select())), 10)
    read, real = [], reading.read_blobs
    monkeypatch.setattr(reading, "read_blobs", lambda wanted, to: read.extend(wanted) or real(wanted, to))
    assert len(ids(resumed(dataset(photos.select()), state))) == len(read) == 40 - len(ids(early))


def test_passes_go_on_from_each_other(photos):
    selection = photos.select("n < 10")
    stream = [batch["id"] for batch in islice(Loader(dataset(selection), epochs=None), 40)]
    loader = Loader(dataset(selection))
    steps = len(loader)

    def take(count=None):
        return [batch["id"] for batch in islice(loader, count)]

    iter(loader)
    assert take(2) == stream[:2]
    loader.set_epoch(0)
    assert take() == stream[2:steps]
    assert take(steps) == stream[steps : 2 * steps]  # stops at len(), without exhausting the iterator
    assert take(1) == stream[2 * steps :][:1]
    loader.sampler.set_epoch(1)
    assert take() == stream[steps : 2 * steps]
    loader.dataset.set_epoch(3)
    assert take() == stream[3 * steps : 4 * steps]
    running = iter(loader)
    next(running)
    loader.reset()
    assert [batch["id"] for batch in running] == stream[:steps]
    with pytest.raises(TypeError, match="no length"):
        len(Loader(dataset(selection), epochs=None))


def test_recaptioning_and_a_later_ingest(tmp_path):
    lake = photo_lake(tmp_path, 12)
    whole = list(Loader(dataset(lake.select(), captions="caption")))
    _, state = saved_after(Loader(dataset(lake.select(), captions="caption")), 2)
    lake.annotate(lake.sql("SELECT id, 'new' AS caption FROM samples"))
    rest = list(resumed(dataset(lake.select(), captions="caption"), state))
    assert ids(rest) == ids(whole[2:]) and {text for batch in rest for text in batch["caption"]} == {"new"}
    packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "more", 5, first=50))
    with pytest.warns(UserWarning, match="continues on version 1"):
        loader = resumed(dataset(lake.select(), captions="caption"), state)
    assert plain(list(loader)) == plain(whole[2:]) and loader.state_dict()["parts"] == state["parts"]


@pytest.mark.parametrize(
    ("sql", "options", "message"),
    [
        ("n < 30", {}, "30 rows .* 40 rows"),
        (None, {"seed": 1}, "seed is 1 here and 0"),
        (None, {"size": 8}, "other buckets"),
    ],
)
def test_a_mismatch_is_named_or_starts_the_next_epoch(photos, sql, options, message):
    _, state = saved_after(Loader(dataset(photos.select())), 2)
    changed = dataset(photos.select(sql), **options)
    with pytest.raises(PacklakeError, match=message):
        resumed(changed, state)
    with pytest.warns(UserWarning, match=message):
        loader = resumed(changed, state, on_change="next_epoch")
    changed.set_epoch(1)
    assert plain(list(loader)) == plain(list(changed))


def test_giving_up_the_last_epoch_of_a_pass_ends_the_pass(photos):
    first = Loader(dataset(photos.select("n < 6")), epochs=2)
    _, state = saved_after(first, len(first) - 1)
    with pytest.warns(UserWarning, match="seed"):
        assert not list(resumed(dataset(photos.select("n < 6"), seed=1), state, epochs=2, on_change="next_epoch"))


def test_setting_the_current_epoch_never_moves(photos):
    loader = Loader(dataset(photos.select("n < 6")), epochs=2)
    assert len([loader.set_epoch(batch["position"]["epoch"]) for batch in islice(loader, 50)]) == len(loader)


def test_what_is_no_state_is_refused(photos):
    loader = Loader(dataset(photos.select()))
    good = loader.state_dict()
    for state in ({}, None, good | {"cursors": [99] * len(good["cursors"])}, good | {"order": 2}):
        with pytest.raises(PacklakeError):
            loader.load_state_dict(state)


def test_batch_at_brings_back_any_ranks_batch_as_it_was(tmp_path):
    lake = photo_lake(tmp_path, 12)
    batches = list(Loader(dataset(lake.select(), rank=2, world_size=3, remainder="pad", same_bucket=True), epochs=2))
    lake.annotate(lake.sql("SELECT id, 'new' AS caption FROM samples"))
    packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "more", 2, first=50))
    later = dataset(lake.select(), batch_size=1)
    assert plain([later.batch_at(json.loads(json.dumps(batch["position"]))) for batch in batches]) == plain(batches)
    with pytest.raises(PacklakeError, match="other rows, buckets or seed"):
        dataset(lake.select(), seed=1).batch_at(batches[0]["position"])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork", "ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata(photos, workers):
    def loader(epoch, **options):
        own = dataset(photos.select("n < 14"), **options)
        own.set_epoch(epoch)
        return StatefulDataLoader(
            own, batch_size=None, num_workers=workers, multiprocessing_context="fork" if workers else None
        )

    first = loader(3)
    steps = [(plain(batch), first.state_dict()) for batch in first]
    for done, (_, state) in enumerate(steps, 1):
        second = loader(0)
        second.load_state_dict(state)
        assert plain(list(second)) == [batch for batch, _ in steps[done:]]
    if workers:
        other = loader(3, batch_size=2)
        other.load_state_dict(steps[0][1])
        earlier = set(multiprocessing.active_children())
        with pytest.raises(PacklakeError, match=r"use packlake\.Loader"):
            list(other)
        for worker in set(multiprocessing.active_children()) - earlier:  # torchdata leaves them when a resume fails
            worker.kill()  # one that has only just been forked may still have a trainer's handler for SIGTERM
            worker.join()
