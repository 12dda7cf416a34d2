"""torchrun --nproc-per-node 2 examples/train_lightning.py LAKE CHECKPOINTS"""

import os

import lightning
import torch
from common import arguments, log, loss_of, make_dataset, make_model
from lightning.pytorch.callbacks import ModelCheckpoint

import packlake


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        loss = loss_of(self.model, batch)
        log(self.global_rank, batch, loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


options = arguments()
trainer = lightning.Trainer(
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    strategy="ddp",
    max_epochs=options.epochs,
    callbacks=[ModelCheckpoint(options.checkpoints, every_n_train_steps=options.save_every)],
    logger=False,
    enable_progress_bar=False,
)
# Lightning counts the epochs, so the loader keeps its default of one per pass. Its state goes into the checkpoint.
loader = packlake.Loader(make_dataset(options.lake))
last = max(options.checkpoints.glob("*.ckpt"), key=os.path.getmtime, default=None)
trainer.fit(Module(), loader, ckpt_path=last)
