"""An ordinary script for DeepSpeed. Try: zerod run --workers 2 examples/train.py --stage 3"""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--checkpoints", help="a folder to save in, and to resume from")
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 32,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
    "zero_optimization": {"stage": args.stage, "stage3_param_persistence_threshold": 0},
}
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(width, 64), nn.GELU()) for width in (2, 64, 64)]
model = nn.Sequential(*blocks, nn.Linear(64, 1))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
if args.checkpoints:
    engine.load_checkpoint(args.checkpoints)

for step in range(engine.global_steps + 1, args.steps + 1):
    # Rows that depend only on the step and the rank are the same after a restart.
    numbers = torch.Generator().manual_seed(step * engine.world_size + engine.global_rank)
    points = torch.randn(32, 2, generator=numbers).to(engine.device)
    loss = nn.functional.mse_loss(engine(points), points.prod(1, keepdim=True))
    engine.backward(loss)
    engine.step()
    if step % 50 == 0:
        if args.checkpoints:
            engine.save_checkpoint(args.checkpoints)
        if engine.global_rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")
