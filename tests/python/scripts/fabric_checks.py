"""Assertions on Fabric with its DeepSpeed strategy."""

import copy
import pathlib
import sys

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from lightning.fabric import Fabric
from lightning.fabric.strategies import DeepSpeedStrategy
from torch import nn

OUT = pathlib.Path(sys.argv[1])


def launch(precision="32-true", **settings):
    fabric = Fabric(
        accelerator="cpu", devices=2, strategy=DeepSpeedStrategy(**settings), precision=precision
    )
    fabric.launch()
    return fabric


def set_up(fabric, seed=0):
    torch.manual_seed(seed)
    with fabric.init_module():
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(6, 6), nn.ReLU()) for _ in range(3)), nn.Linear(6, 2)
        )
    return fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))


def take_step(fabric, model, optimizer):
    rows = torch.randn(3, 6, generator=torch.Generator().manual_seed(fabric.global_rank))
    fabric.backward(model(rows).float().square().mean(), model=model)
    optimizer.step()
    optimizer.zero_grad()


def values(model):
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return copy.deepcopy(model.state_dict())


def same(a, b):
    return all(torch.equal(a[key], b[key].to(a[key].dtype)) for key in a)


def several_models_train_apart_and_alike():
    fabric = launch(
        config={"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    )
    first, second = set_up(fabric), set_up(fabric)
    assert all(value.numel() == 0 for value in first[0].state_dict().values())
    before = values(first[0])
    take_step(fabric, *first)
    assert not same(before, values(first[0]))
    assert same(before, values(second[0]))
    take_step(fabric, *second)
    assert same(values(first[0]), values(second[0]))
    assert fabric.all_gather(torch.tensor(fabric.local_rank)).tolist() == [0, 1]
    assert fabric.broadcast(fabric.global_rank + 5) == 5


def the_optimizer_is_wrapped_and_fp16_has_its_settings():
    fabric = launch(
        "16-mixed", stage=3, initial_scale_power=5, loss_scale_window=12, cpu_checkpointing=True
    )
    model, optimizer = set_up(fabric)
    assert isinstance(
        optimizer.optimizer, deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
    )
    assert isinstance(optimizer.optimizer.optimizer, torch.optim.SGD)
    assert (optimizer.loss_scaler.cur_scale, optimizer.loss_scaler.scale_window) == (32, 12)
    assert deepspeed.checkpointing.is_configured()
    before = values(model)
    take_step(fabric, model, optimizer)
    assert not same(before, values(model))


def a_bf16_checkpoint_comes_back(stage):
    folder = OUT / f"stage-{stage}"
    fabric = launch("bf16-mixed", stage=stage)
    model, optimizer = set_up(fabric)
    assert isinstance(model._forward_module, deepspeed.DeepSpeedEngine)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    take_step(fabric, model, optimizer)
    fabric.save(folder, {"model": model, "optimizer": optimizer, "epoch": 4})

    fabric = launch("bf16-mixed", stage=stage)
    state = dict(zip(["model", "optimizer"], set_up(fabric, seed=1), strict=True), epoch=0)
    assert "ds_version" in fabric.load(folder, state)
    assert state["epoch"] == 4
    assert same(values(model), values(state["model"]))
    whole = folder / f"whole-{fabric.global_rank}"
    convert_zero_checkpoint_to_fp32_state_dict(folder, whole, tag="checkpoint")
    assert same(values(model), torch.load(whole / "pytorch_model.bin"))


def a_module_is_built_in_its_precision_and_sharded_only_at_stage_3(stage):
    with launch("bf16-true", stage=stage).init_module(empty_init=True):
        layer = nn.Linear(4, 4)
    assert (layer.weight.dtype, layer.weight.numel()) == (torch.bfloat16, 0 if stage == 3 else 16)


checks = [
    several_models_train_apart_and_alike(),
    the_optimizer_is_wrapped_and_fp16_has_its_settings(),
    *map(a_bf16_checkpoint_comes_back, (1, 2, 3)),
    *map(a_module_is_built_in_its_precision_and_sharded_only_at_stage_3, (2, 3)),
]
print(f"all {len(checks)} checks hold")
