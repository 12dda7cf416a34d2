"""Under Lightning's own counting, every row still comes once per epoch."""

import logging

import lightning
import pytest
import torch
from batches import all_ids
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from packlake import Dataset, Loader, PacklakeError

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.trained, self.validations = [], []

    def training_step(self, batch):
        self.trained += [(batch["position"]["epoch"], name) for name in batch["id"]]
        return self.weight.sum()

    def on_validation_epoch_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += zip(batch["id"], batch["geometry"]["flipped"].tolist(), strict=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(train, validation=None, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer, module = lightning.Trainer(**quiet, enable_checkpointing="callbacks" in options, **options), Recorder()
    trainer.fit(module, train, validation, ckpt_path=checkpoint)
    return trainer, module


@pytest.fixture(scope="module")
def rows(photos):
    return photos.select("n < 12")


def loader(rows, batch_size=3, **options):
    return Loader(Dataset(rows, size=8, batch_size=batch_size, media=None, **options), threads=1)


@pytest.mark.parametrize("saved", ["at a step", "at the epoch's end", "after fit"])
@pytest.mark.parametrize(
    "runs",  # the batch size of each, and the step at which it stops
    [
        [(3, 3), (3, 4), (3, 5), (3, None)],
        [(3, 2), (6, 3), (2, 5), (3, 100)],
        [(2, 5), (6, 7), (2, 10), (4, None)],
        [(6, 1), (2, 4), (3, 8), (6, 100)],
    ],
)
def test_resumed_runs_give_every_row_once_per_epoch(rows, tmp_path, saved, runs):
    trained, path = [], None
    for batch_size, stop in runs:
        every = {"every_n_train_steps": 1} if saved == "at a step" else {"save_on_train_epoch_end": True}
        saver, limit = ModelCheckpoint(tmp_path / str(stop), **every), {"max_steps": stop} if stop else {}
        trainer, module = fit(loader(rows, batch_size), loader(rows), path, max_epochs=3, callbacks=[saver], **limit)
        trained, path = trained + module.trained, saver.best_model_path
        if saved == "after fit":
            trainer.save_checkpoint(path)
    assert sorted(trained) == [(epoch, name) for epoch in range(3) for name in all_ids(rows)]


@pytest.mark.parametrize("saved", [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}])
def test_a_run_whose_rows_change_gives_the_unseen_and_then_whole_epochs(photos, tmp_path, saved):
    trained, path = [], None
    for count, batch_size, stop in [(9, 3, 2), (12, 1, 4), (12, 4, 5), (15, 3, 7), (18, 2, 100)]:
        dataset = Dataset(photos.select(f"n < {count}"), size=count, batch_size=batch_size, media=None)
        saver, changing = ModelCheckpoint(tmp_path / str(stop), **saved), Loader(dataset, on_change="continue")
        _, module = fit(changing, None, path, max_epochs=3, max_steps=stop, callbacks=[saver])
        trained, path = trained + module.trained, saver.best_model_path
    names = all_ids(photos.select())
    assert sorted(trained) == [(epoch, name) for epoch, count in enumerate([12, 18, 18]) for name in names[:count]]


def test_a_limit_on_training_batches_still_ends_the_epoch(rows, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=-1, filename="{step}")
    options = {"max_epochs": 3, "limit_train_batches": 2}
    _, whole = fit(loader(rows), callbacks=[saver], **options)
    assert [epoch for epoch, _ in whole.trained] == [0] * 6 + [1] * 6 + [2] * 6
    for steps in (1, 2, 3):
        _, rest = fit(loader(rows), None, tmp_path / f"step={steps}.ckpt", **options)
        assert rest.trained == whole.trained[3 * steps :]


@pytest.mark.parametrize(("limit", "count"), [(1.0, 12), (3, 9)])
def test_every_validation_sees_the_same_samples(rows, limit, count):
    trainer, module = fit(loader(rows), val := loader(rows, flip=True), max_epochs=2, limit_val_batches=limit)
    trainer.validate(module, val, verbose=False)
    sanity, *validations = module.validations
    assert len(sanity) == 6 and len(set(validations[0])) == count and validations == [validations[0]] * 3


def test_a_plain_dataloader_goes_through_the_epochs(rows):
    _, module = fit(DataLoader(loader(rows).dataset, batch_size=None), max_epochs=3)
    assert module.trained == fit(loader(rows), max_epochs=3)[1].trained


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("saved", [{"every_n_train_steps": 2}, {"save_on_train_epoch_end": True}])
def test_a_plain_dataloader_follows_epochs_that_are_cut_short_or_resumed(rows, tmp_path, options, saved):
    def plain():
        return DataLoader(loader(rows, batch_size=1, flip=True).dataset, batch_size=None, **options)

    expected = fit(loader(rows, batch_size=1), max_epochs=4, limit_train_batches=2)[1].trained
    saver = ModelCheckpoint(tmp_path, **saved)
    _, first = fit(plain(), plain(), max_epochs=2, limit_train_batches=2, callbacks=[saver])
    assert first.validations[1] == first.validations[2]
    _, rest = fit(plain(), None, saver.best_model_path, max_epochs=4, limit_train_batches=2)
    assert first.trained + rest.trained == expected


@pytest.mark.parametrize("epochs", [2, None])
def test_a_loader_that_counts_epochs_too_is_refused(rows, epochs):
    with pytest.raises(PacklakeError, match="Leave epochs= out"):
        fit(Loader(loader(rows).dataset, epochs=epochs), max_steps=3)
