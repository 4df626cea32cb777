"""A zerod.Program. It waits before its eighth micro-batch for as long as the file $GATE exists."""

import os
import time

import torch
from torch import nn

import zerod

x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
reads = 0


def make():
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(8, 1))


def loss(model, batch):
    assert model.training == torch.is_grad_enabled()
    return nn.functional.mse_loss(model(batch["x"]), batch["x"][:, :1].square())


def read(rows):
    global reads
    reads += torch.is_grad_enabled()
    while reads >= 8 and os.path.exists(os.environ.get("GATE", "")):
        time.sleep(0.05)
    return {"x": x[rows] + 0.1 * torch.randn(len(rows), 8)}


program = zerod.Program()
program.add_model(
    "net", make, loss, groups=lambda model: [{"params": model[2].parameters(), "lr_scale": 2}]
)
program.add_model("broken", make, lambda model, batch: batch["y"])
program.add_data("rows", lambda: zerod.Dataset(len(x), read))
program.run()
