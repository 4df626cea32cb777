"""What the scripts share. With --stage they use DeepSpeed, and without it one plain process."""

import argparse
import os

import torch

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("task", nargs="?")
parser.add_argument("--stage", type=int)
parser.add_argument("--stop", action="store_true", help="half way")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS, ROWS = 4, 2
ACCUMULATE = 4 // RANKS
# With a smaller eps, a gradient that is 0 but for rounding would move its weight at random.
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
ZERO = {
    "stage": args.stage,
    "stage3_param_persistence_threshold": 32,
    "stage3_gather_16bit_weights_on_model_save": True,
}


def make_model():
    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()) for _ in range(3)]
    return torch.nn.Sequential(*blocks, torch.nn.Linear(8, 1))


def make_data():
    x = torch.randn(STEPS * 4 * ROWS, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x[:, :1] * x[:, 1:2])


def keep(state, name="after"):
    if RANK == 0:
        os.makedirs(args.out, exist_ok=True)
        torch.save({key: value.clone() for key, value in state.items()}, f"{args.out}/{name}.pt")
