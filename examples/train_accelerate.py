"""accelerate launch --num_processes 2 examples/train_accelerate.py LAKE CHECKPOINTS"""

import torch
from accelerate import Accelerator
from common import arguments, log, loss_of, make_dataset, make_model

import packlake

options = arguments()
accelerator = Accelerator(cpu=not torch.cuda.is_available())

model = make_model()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = packlake.Loader(make_dataset(options.lake), device=accelerator.device, epochs=options.epochs)
# The loader splits the data over the ranks by itself, and prepare() leaves it as it is.
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(loader)

done = max((int(path.name) for path in options.checkpoints.glob("[0-9]*")), default=0)
if done:
    accelerator.load_state(options.checkpoints / str(done))

for step, batch in enumerate(loader, done + 1):
    loss = loss_of(model, batch)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    log(accelerator.process_index, batch, loss)
    if step % options.save_every == 0:
        accelerator.save_state(options.checkpoints / "new")
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            (options.checkpoints / "new").rename(options.checkpoints / str(step))

accelerator.end_training()
