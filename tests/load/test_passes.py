"""Which epoch each pass over a bare Dataset reads, and what Accelerate learns of a Loader's passes."""

import multiprocessing
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from packlake import Dataset, Loader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork", "ignore:.*set_vital"
)


def dataset(photos, rows=20):
    return Dataset(photos.select(f"n < {rows}"), size=8, media=None)


def epochs(batches):
    return [batch["position"]["epoch"] for batch in batches]


def workers(count, persistent=False, start="fork"):
    options = {"multiprocessing_context": start, "persistent_workers": persistent} if count else {}
    return {"batch_size": None, "num_workers": count, **options}


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("options", [workers(0), workers(2), workers(2, persistent=True)])
def test_a_finished_pass_is_followed_by_the_next_epoch(photos, kind, options):
    loader = kind(dataset(photos), **options)
    assert epochs(loader) == [0] * 20
    assert epochs(islice(loader, 1)) == [1]  # a look at one batch finishes nothing
    assert epochs(islice(loader, len(loader))) == [1] * 20  # as trainers do, without asking for more
    assert epochs(loader) == [2] * 20
    for _ in range(2):
        loader.dataset.set_epoch(7)
        assert epochs(loader) == [7] * 20
    assert epochs(loader) == [8] * 20


@pytest.mark.parametrize("options", [workers(3), workers(1, start="spawn")])
def test_a_worker_that_is_done_at_once_does_not_move_the_others(photos, options):
    loader = DataLoader(dataset(photos, rows=2), **options)
    assert [epochs(loader) for _ in range(2)] == [[0, 0], [1, 1]]


def test_set_epoch_during_a_pass_chooses_the_next(photos):
    own = dataset(photos, rows=3)
    own.set_epoch(5)
    assert [own.set_epoch(2) or batch["position"]["epoch"] for batch in own] == [5] * 3 and epochs(own) == [2] * 3


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("taken", [3, 4, None])
def test_a_resumed_stateful_dataloader_goes_on_to_later_epochs(photos, count, taken):
    first, second = (StatefulDataLoader(dataset(photos, rows=4), **workers(count)) for _ in range(2))
    seen = epochs(first) + epochs(islice(first, taken))
    second.load_state_dict(first.state_dict())
    while len(seen) < 16:
        seen += epochs(second)
    assert seen == [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4


def test_forked_ranks_count_their_own_epochs(photos):
    own, context = dataset(photos, rows=2), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        rank = context.Process(target=lambda: results.put([epochs(DataLoader(own, **workers(1))) for _ in range(2)]))
        rank.start()
        rank.join()
        assert rank.exitcode == 0 and results.get() == [[0, 0], [1, 1]]


def test_accelerate_syncs_the_gradients_at_the_end_of_a_pass(photos):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def synced(batches):
        for _ in batches:
            with accelerator.accumulate():
                yield accelerator.sync_gradients

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    try:
        theirs, ours = accelerator.prepare(DataLoader(range(5)), Loader(dataset(photos, rows=5)))
        expected = list(synced(theirs))
        assert expected == [False, False, True, False, True] == list(synced(ours)) == list(synced(ours))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
