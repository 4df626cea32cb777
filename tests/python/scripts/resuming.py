"""Saves every other step, and resumes. Before step N it does what the file OUT/at-N says, once."""

import argparse
import os
import pathlib
import signal
import sys
import time

import deepspeed
import torch
import torch.distributed as dist

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("out", type=pathlib.Path)
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()
assert args.local_rank == int(os.environ["LOCAL_RANK"])

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
config = {"train_batch_size": 2, "zero_optimization": {"stage": 2}}
engine, _, _, scheduler = deepspeed.initialize(
    model=model,
    optimizer=optimizer,
    config=config,
    lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
)
engine.load_checkpoint(args.out)
# It is never closed.
losses = open(args.out / f"losses-{dist.get_rank()}", "w")  # noqa: SIM115
while engine.global_steps < 6:
    order = args.out / f"at-{engine.global_steps + 1}"
    if order.exists() and dist.get_rank() == 1:
        what = order.read_text()
        while what == "wait" and order.exists():
            time.sleep(0.05)
        order.unlink(missing_ok=True)
        if what == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif what == "raise":
            raise ValueError("a bad batch")
        elif what == "exit":
            sys.exit(3)
    dist.barrier()
    loss = engine(torch.full((4,), dist.get_rank() + engine.global_steps / 4)).square().sum()
    engine.backward(loss)
    engine.step()
    print(loss.item(), file=losses)
    if engine.global_steps % 2 == 0:
        engine.save_checkpoint(args.out)
if dist.get_rank() == 0:
    print(model.weight.tolist())
