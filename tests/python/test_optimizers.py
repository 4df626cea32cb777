"""The user's optimizers and schedules, and the config's."""

import copy
import functools

import bitsandbytes
import pytest
import torch
from support import (
    Net,
    adamw,
    assert_alike,
    batch,
    bits,
    config,
    ranks,
    start,
    train,
    trained_plainly,
    weights,
)
from torch import optim
from zerod.ops.adam import DeepSpeedCPUAdam

import zerod
from zerod.ops import FusedLamb, KernelOptimizer

FUSED = {
    "AdamW": adamw,
    "Adam": functools.partial(optim.Adam, lr=0.02, eps=1e-3, weight_decay=0.1),
    "SGD": functools.partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "Adagrad": functools.partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
}
IN_PYTHON = {
    "amsgrad": functools.partial(optim.AdamW, lr=0.02, eps=1e-3, amsgrad=True),
    "RMSprop": functools.partial(optim.RMSprop, lr=0.005, eps=1e-3, momentum=0.5),
    "NAdam": functools.partial(optim.NAdam, lr=0.02, eps=1e-3),
}


def in_groups(make):
    def made(parameters):
        listed = list(parameters)
        matrices = [p for p in listed if len(getattr(p, "ds_shape", p.shape)) > 1]
        return make(
            [{"params": matrices}, {"params": [p for p in listed if p.dim() == 1], "lr": 0.01}]
        )

    return made


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", FUSED | IN_PYTHON)
@ranks()
def test_an_optimizer_has_groups_a_scheduler_and_a_checkpoint(stage, name, tmp_path):
    make, schedulers = in_groups((FUSED | IN_PYTHON)[name]), []

    def schedule(optimizer):
        return optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    def step_plainly(model, optimizer, step):
        schedulers.append(schedule(optimizer)) if step == 0 else schedulers[0].step()

    def begin(model):
        return zerod.initialize(
            model=model, optimizer=make, lr_scheduler=schedule, config=config(stage)
        )[0]

    model = Net()
    reference = trained_plainly(model, optimizer=make, steps=4, after_backward=step_plainly)
    first = train(begin(model), 2)
    assert bool(first.basic_optimizer.state) == (name in IN_PYTHON)
    first.save_checkpoint(tmp_path)
    second = begin(Net())
    second.load_checkpoint(tmp_path)
    assert_alike(train(second, 2).module, reference)


class MuonAndAdamW:
    """PyTorch's two, as DeepSpeed divides the parameters between them."""

    def __init__(self, parameters):
        embedding, *rest = parameters
        matrices, vectors = ([p for p in rest if p.dim() == n] for n in (2, 1))
        self.parts = (
            optim.Muon(matrices, 0.02, weight_decay=0.1),
            optim.AdamW([embedding, *vectors], 0.005, (0.9, 0.95), 1e-3, 0.1),
        )

    def __getattr__(self, name):
        return lambda: [getattr(part, name)() for part in self.parts]


def assert_moved_alike(module, reference, start, tolerance):
    """Muon computes in bf16, so it is compared by each tensor's change."""
    for name, value in weights(module).items():
        before, expected = start.get_parameter(name), reference.get_parameter(name)
        assert (value - expected).norm() <= tolerance * (expected - before).norm(), name


@pytest.mark.parametrize("stage", [0, 3])
@ranks(3)
def test_the_configs_muon_is_pytorchs_with_adamw_for_the_rest(stage):
    model = Net()
    before = copy.deepcopy(model)
    reference = trained_plainly(model, 3, MuonAndAdamW)
    params = {"muon_lr": 0.02, "adam_lr": 0.005, "eps": 1e-3, "weight_decay": 0.1}
    settings = config(stage, optimizer={"type": "Muon", "params": params})
    engine = train(zerod.initialize(model=model, config=settings)[0])
    assert engine.get_lr() == pytest.approx([0.02, 0.005])
    assert_moved_alike(engine.module, reference, before, 0.05)


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("shape", [(96, 40), (40, 96), (3, 24, 50), (20, 4, 3, 3)])
@ranks()
def test_muon_steps_as_pytorchs_on_the_same_gradients(shape, nesterov):
    """Experts are a matrix each, and a convolution's filters are one."""
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.zeros(shape))
    model.forward = lambda gradient: (model.weight * gradient).sum()
    matrices = (-1, *shape[-2:]) if len(shape) < 4 else (1, shape[0], -1)
    plain = [matrix.clone().requires_grad_() for matrix in torch.zeros(shape).view(matrices)]
    settings = {"lr": 0.1, "weight_decay": 0.5, "momentum": 0.8, "nesterov": nesterov}
    reference = optim.Muon(plain, **settings)
    if len(shape) == 2:
        engine = start(model, 2, functools.partial(optim.Muon, **settings))
    else:
        engine = start(model, 2, lambda p: KernelOptimizer(p, zerod._C.UpdateKind.muon, **settings))
    for gradient in torch.randn(3, *shape):
        engine.backward(engine(gradient))
        engine.step()
        for matrix, part in zip(plain, gradient.view(matrices), strict=True):
            matrix.grad = part
        reference.step()
    expected = torch.stack(plain).view(shape)
    assert (model.weight - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("name", "make"), [("AdamW8bit", bitsandbytes.optim.AdamW8bit), ("Lamb", FusedLamb)]
)
@ranks()
def test_other_libraries_classes_name_the_configs_optimizers(name, make):
    model, params = Net(), {"lr": 0.01, "weight_decay": 0.1}
    settings = config(2, optimizer={"type": name, "params": params})
    named = zerod.initialize(model=copy.deepcopy(model), config=settings)[0]
    given = start(model, 2, functools.partial(make, **params))
    assert bits(train(given).module) == bits(train(named).module)


@ranks()
def test_offload_to_disk_changes_no_bit(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path / "nvme")}
    model = Net()
    plain = train(start(copy.deepcopy(model), 3))
    offloaded = train(start(model, 3, zero={"offload_optimizer": disk, "offload_param": disk}))
    assert bits(offloaded.module) == bits(plain.module)
    assert not any((tmp_path / "nvme").iterdir())


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.LBFGS])
@ranks(1)
def test_one_that_needs_whole_matrices_is_refused_by_name(kind):
    with pytest.raises(zerod.UsageError, match=f"{kind.__name__} cannot be sharded"):
        start(torch.nn.Linear(4, 4, bias=False), 2, kind)


@ranks(1)
def test_state_is_never_lost_in_silence():
    model = Net()
    optimizer = adamw(model.parameters())
    model(torch.ones(1, 2).long()).backward()
    optimizer.step()
    with pytest.raises(zerod.UsageError, match="has state already"):
        start(model, 2, lambda _: optimizer)
    wrapped = start(model, 2).optimizer
    with pytest.raises(zerod.UsageError, match="load_checkpoint"):
        wrapped.load_state_dict(wrapped.state_dict())


@ranks()
def test_the_optimizer_decides_what_is_trained():
    model = Net()

    def of_the_blocks(parameters):
        return adamw(list(parameters)[1:])

    reference = trained_plainly(model, optimizer=of_the_blocks)
    assert_alike(train(start(model, 3, of_the_blocks)).module, reference)


@pytest.mark.parametrize("from_ops", [False, True])
@ranks()
def test_the_configs_optimizer_and_schedule(from_ops):
    def set_rate(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = [0.01, 0.01, 0.02, 0.03, 0.03][step]

    model, params = Net(), {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}
    reference = trained_plainly(model, steps=5, after_backward=set_rate)
    warmup = {
        "warmup_min_lr": 0.01,
        "warmup_max_lr": 0.03,
        "warmup_num_steps": 2,
        "warmup_type": "linear",
    }
    settings = config(2, scheduler={"type": "WarmupLR", "params": warmup})
    if not from_ops:
        settings["optimizer"] = {"type": "Adam", "params": params}
    given = DeepSpeedCPUAdam(model.parameters(), **params) if from_ops else None
    engine, _, _, scheduler = zerod.initialize(model=model, optimizer=given, config=settings)
    assert_alike(train(engine, 5).module, reference)
    assert scheduler.get_last_lr() == engine.get_lr() == [0.03]


@ranks()
def test_the_config_may_name_pytorchs_optimizer_and_schedule():
    def halve(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 0.01 / 2**step

    model, params = Net(), {"lr": 0.01, "eps": 1e-3}
    rmsprop = functools.partial(optim.RMSprop, **params)
    reference = trained_plainly(model, optimizer=rmsprop, after_backward=halve)
    settings = config(3, scheduler={"type": "ExponentialLR", "params": {"gamma": 0.5}})
    settings["optimizer"] = {"type": "RMSprop", "params": params}
    assert_alike(train(zerod.initialize(model=model, config=settings)[0]).module, reference)


@ranks()
def test_a_frozen_engine_takes_the_half_resolved_config_that_frameworks_give_it():
    model = Net()
    expected = model(batch(0, 0))
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": 0, "warmup_max_lr": "auto"}}
    zero = {"stage3_param_persistence_threshold": "auto", "stage3_prefetch_bucket_size": "auto"}
    engine = start(model, 3, optimizer=None, scheduler=scheduler, zero=zero)
    assert torch.equal(engine(batch(0, 0)), expected)
