"""A run that moves from DeepSpeed to zerod. Each runs it: one saves half way, and one resumes.

A step has the same rows on any number of ranks that divides 6.
"""

import argparse
import json
import os
import pathlib
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

action, case, folder, losses_file = sys.argv[1:5]
ADAMW = {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1, "torch_adam": True}}
CASES = {
    "stage-1": {"zero_optimization": {"stage": 1}, "bf16": {"enabled": True}},
    "stage-2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "stage-3": {"zero_optimization": {"stage": 3, "sub_group_size": 10}},
    "fp16": {
        "zero_optimization": {"stage": 2},
        "fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3},
    },
}


class Model(nn.Module):
    """With a tied weight, a frozen one, a buffer, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(7, 5), nn.Linear(5, 5, bias=False)
        self.mix, self.head = nn.Linear(5, 5), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("gain", torch.rand(5) + 0.5)

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens[:, :-1]))
        logits = self.head(self.mix(x).tanh() * self.gain.to(x.dtype))
        return nn.functional.cross_entropy(logits.float().mT, tokens[:, 1:])


deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
deepspeed.init_distributed("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(action == "save")
model = Model()
groups = [
    {"params": [model.embed.weight, model.mix.weight]},
    {"params": [model.mix.bias], "weight_decay": 0},
]
config = CASES[case] | {
    "train_micro_batch_size_per_gpu": 6 // ranks,
    "gradient_clipping": 0.5,
    "optimizer": ADAMW,
    "scheduler": {
        "type": "WarmupCosineLR",
        "params": {"total_num_steps": 14, "warmup_num_steps": 3},
    },
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
if action == "resume":
    assert engine.load_checkpoint(folder)[1]["epoch"] == 3
record = []
while engine.global_steps < 14:
    if engine.global_steps == 8 and action == "save":
        engine.save_checkpoint(
            folder, client_state={"epoch": 3, "args": argparse.Namespace(seed=1)}
        )
    rows = torch.randint(7, (6, 5), generator=torch.Generator().manual_seed(engine.global_steps))
    loss = engine(rows.chunk(ranks)[rank])
    overflows = case == "fp16" and engine.global_steps in (5, 6, 12)
    engine.backward(loss * (torch.inf if overflows else 1))
    engine.step()
    dist.all_reduce(total := loss.detach().clone())
    if engine.global_steps > 8:
        scale = getattr(engine.optimizer, "cur_scale", 1)
        record.append([total.item() / ranks, engine.get_lr()[0], scale, engine.skipped_steps])
if rank == 0:
    pathlib.Path(losses_file).write_text(json.dumps(record) + "\n")
if action == "save":
    dist.barrier()
    os._exit(0)  # DeepSpeed's ranks now and then abort as Python ends.
