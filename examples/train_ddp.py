"""torchrun --nproc-per-node 2 examples/train_ddp.py LAKE CHECKPOINTS"""

import os

import torch
import torch.distributed as dist
from common import arguments, log, loss_of, make_dataset, make_model

import packlake

options = arguments()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = torch.nn.parallel.DistributedDataParallel(make_model().to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = packlake.Loader(make_dataset(options.lake), device=device, epochs=options.epochs)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
checkpoint = options.checkpoints / "last.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, map_location=device).items():
        parts[name].load_state_dict(state)

for step, batch in enumerate(loader, 1):
    loss = loss_of(model, batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log(dist.get_rank(), batch, loss)
    # The loader's state is the same on every rank, so one rank saves it.
    if step % options.save_every == 0 and dist.get_rank() == 0:
        options.checkpoints.mkdir(parents=True, exist_ok=True)
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)

dist.destroy_process_group()
