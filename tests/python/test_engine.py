"""A step of the engine, against one process of plain PyTorch."""

import copy
import gc
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from support import (
    WIDTH,
    Block,
    Net,
    adamw,
    assert_alike,
    batch,
    bits,
    config,
    own_batch,
    ranks,
    run_ranks,
    start,
    train,
    trained_plainly,
    weights,
)
from torch import nn

import zerod

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


@STAGES
@pytest.mark.parametrize("zero", [{}, OFFLOAD], ids=["", "offload"])
@ranks()
def test_it_trains_as_one_process_does(stage, zero):
    model = Net()
    model.blocks[1].requires_grad_(False)

    def clip(model, optimizer, step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    reference = trained_plainly(model, 4, after_backward=clip)
    engine = train(start(model, stage, accumulate=2, zero=zero, gradient_clipping=0.5))
    assert engine.get_global_grad_norm() > 0.5
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (3, 6, 24)
    assert_alike(model, reference)


@STAGES
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@ranks()
def test_16_bit_weights_follow_fp32_masters_and_buffers_keep_their_type(stage, precision):
    model = Net()
    model.register_buffer("inv_freq", torch.tensor([1 / 3]), persistent=False)
    before, reference = weights(copy.deepcopy(model)), weights(trained_plainly(model))
    train(start(model, stage, precision=precision))
    assert model.embed.weight.dtype == zerod.config.DTYPES[precision]
    assert model.inv_freq.item() == torch.tensor(1 / 3).item()
    after = weights(model)
    error = torch.cat([(after[name] - reference[name]).flatten() for name in after]).norm()
    change = torch.cat([(before[name] - reference[name]).flatten() for name in after]).norm()
    assert error < change * (0.1 if precision == "bf16" else 0.02)


@ranks()
def test_batch_norm_runs_in_bf16():
    engine = start(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 3, precision="bf16")
    engine.backward(engine(torch.randn(5, 4).bfloat16()).sum())
    engine.step()
    assert engine.module[1].running_mean.abs().sum() > 0


@STAGES
@ranks()
def test_the_caller_may_end_a_step_early_or_late(stage):
    model = Net()
    reference = copy.deepcopy(model)
    plain, engine = adamw(reference.parameters()), start(model, stage, accumulate=2)
    for step, micro_steps in enumerate([1, 3, 2]):
        plain.zero_grad()
        for number in range(2 * micro_steps):
            (reference(batch(step, number)) / 2).backward()
        plain.step()
        for micro_step in range(micro_steps):
            # In the last step, it says so only after the backward.
            engine.set_gradient_accumulation_boundary(micro_step + 1 == micro_steps and step < 2)
            engine.backward(engine(own_batch(step, micro_step)), scale_wrt_gas=False)
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
    assert_alike(model, reference)


@STAGES
@pytest.mark.parametrize("way", ["no_sync", "two backwards", "the loss's own"])
@ranks()
def test_other_ways_to_accumulate(stage, way):
    model = Net()
    reference = trained_plainly(model, 4)
    engine = start(model, stage)
    for step in range(3):
        first, second = (engine(own_batch(step, i)) / 2 for i in range(2))
        if way == "no_sync":
            with engine.no_sync():
                engine.backward(first)
        elif way == "two backwards":
            engine.backward(first)
        else:
            engine.scale(first).backward()
        engine.backward(second)
        engine.step()
    assert_alike(model, reference)


@pytest.mark.parametrize("scaled", [False, True])
@ranks()
def test_a_loss_of_the_bare_modules_may_be_shared_and_need_not_be_scaled(scaled):
    model = Net()
    engines = [start(copy.deepcopy(model), stage, precision="fp16") for stage in (1, 3, 2)]
    *sharing, alone = engines
    loss = sum(engine.module(own_batch(0, 0)) for engine in sharing)
    (sharing[0].scale(loss) if scaled else loss).backward()
    alone.backward(alone(own_batch(0, 0)))
    for engine in engines:
        engine.step()
        assert engine.get_global_grad_norm() > 0
    for engine in sharing:
        assert engine.get_global_grad_norm() == pytest.approx(alone.get_global_grad_norm(), 1e-2)


@pytest.mark.parametrize("stage", [0, 1, 2])
@ranks()
def test_zero_grad_drops_what_it_does_in_deepspeed(stage):
    model = Net()
    other, engine = start(copy.deepcopy(model), stage), start(model, stage)
    for each in engine, other:
        each.backward(each(own_batch(0, 0)))
    engine.zero_grad()
    engine.backward(engine(own_batch(0, 0)))
    for each in engine, other:
        each.step()
    ratio = engine.get_global_grad_norm() / other.get_global_grad_norm()
    assert ratio == pytest.approx(1 if stage < 2 else 2)


@ranks()
def test_a_sharded_parameter_knows_its_shape():
    model = Net()
    shapes = [parameter.shape for parameter in model.parameters()]
    engine = start(model, 3)
    assert [parameter.ds_shape for parameter in engine.parameters()] == shapes
    assert {(p.ds_persist, p.ds_status.name, p.numel() > 0) for p in engine.parameters()} == {
        (True, "AVAILABLE", True),
        (False, "NOT_AVAILABLE", False),
    }


@STAGES
@ranks()
def test_a_generator_learns_through_a_discriminator(stage):
    def run(make, judge, backward, optimizers, numbers):
        for step in range(3):
            noise = torch.cat([batch(step, number) for number in numbers]).float() / 9
            backward(make, judge(make(noise)).square().mean())
            optimizers[0].step()
            optimizers[0].zero_grad()
            optimizers[1].zero_grad()
            backward(judge, (judge(make(noise).detach()) - 1).square().mean())
            optimizers[1].step()
            optimizers[1].zero_grad()

    models = [
        nn.Sequential(nn.Linear(6, WIDTH), Block()),
        nn.Sequential(Block(), nn.Linear(WIDTH, 2)),
    ]
    references = copy.deepcopy(models)
    run(
        *references,
        lambda _, loss: loss.backward(),
        [adamw(m.parameters()) for m in references],
        [0, 1],
    )
    engines = [start(model, stage) for model in models]
    run(*engines, zerod.Engine.backward, engines, [dist.get_rank()])
    for model, reference in zip(models, references, strict=True):
        assert_alike(model, reference)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("by_config", [False, True])
@ranks()
def test_autocast(stage, by_config):
    model, seen = Net(), []
    model.head.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        reference = trained_plainly(model)
    seen.clear()
    engine = start(model, stage, torch_autocast={"enabled": by_config, "dtype": "bfloat16"})
    with torch.autocast("cpu", torch.bfloat16, enabled=not by_config):
        train(engine)
    assert set(seen) == {torch.bfloat16}
    assert_alike(model, reference, 5e-3)


def test_reproducible_bits_depend_on_neither_stage_nor_ranks():
    def run(stage):
        engine = start(
            Net(lambda: Block(dropout=0.2)),
            stage,
            train_batch_size=8,
            accumulate=None,
            precision="bf16",
            zerod={"reproducible": True},
            gradient_clipping=0.5,
        )
        for step in range(3):
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(engine(batch(step, engine.micro_batch() or 0)))
                engine.step()
        return bits(engine.module)

    results = [
        run_ranks(size, lambda stage=stage: run(stage)) for stage in range(4) for size in (1, 2, 3)
    ]
    assert len({value for each in results for value in each}) == 1


@pytest.mark.parametrize("stage", [0, 2])
@ranks()
def test_weights_that_are_loaded_afterwards_are_trained(stage):
    model, other = (Net().bfloat16().float() for _ in range(2))
    engine = start(model, stage, precision="bf16")
    model.load_state_dict(other.state_dict())
    assert bits(train(engine).module) == bits(train(start(other, stage, precision="bf16")).module)


@ranks()
def test_a_forked_loader_leaves_the_weights_alone():
    model = Net()
    reference = trained_plainly(model)
    rows = torch.cat([batch(0, 0), batch(0, 1)])
    engine, _, loader, _ = zerod.initialize(
        model=model, optimizer=adamw, config=config(2), training_data=rows
    )
    (share,) = loader
    shares = [torch.empty_like(share) for _ in range(2)]
    dist.all_gather(shares, share)
    assert sorted(torch.cat(shares).tolist()) == sorted(rows.tolist())
    if (child := os.fork()) == 0:
        engine._sharding._engine = None
        del engine, model
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_alike(train(engine).module, reference)


@pytest.mark.parametrize("stage", [2, 3])
@ranks()
def test_a_module_passes_from_engine_to_engine(stage):
    model = Net()
    reference = trained_plainly(model)
    frozen = start(model, stage, optimizer=None)
    loss = frozen(batch(0, 0))
    with pytest.raises(zerod.UsageError, match="frozen"):
        frozen.step()
    engine = start(model, stage)
    assert engine(batch(0, 0)) == loss
    with pytest.raises(zerod.UsageError, match="later one"):
        frozen(batch(0, 0))
    assert_alike(train(engine).module, reference)


@pytest.mark.parametrize("stage", [2, 3])
@ranks()
def test_an_engine_is_freed_with_its_module(stage):
    engine = train(start(Net(), stage))
    native = weakref.ref(engine._native)
    del engine
    gc.collect()
    assert native() is None


@pytest.mark.parametrize("stage", [2, 3])
@ranks()
def test_a_copy_of_the_module_is_a_plain_one(stage):
    model = nn.Sequential(Block(), Block())
    x = torch.randn(2, WIDTH)
    expected = model(x)
    start(model, stage)
    with zerod.zero.GatheredParameters(model.parameters()):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for plain in copies if dist.get_rank() == 0 else ():
        assert torch.equal(plain(x), expected)
        assert not hasattr(plain[0].norm.weight, "ds_id")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_batch_size": 6, "accumulate": None}, "cannot share evenly"),
        ({"zerod": {"recompute": True}}, "for the built-in models"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "needs a loss scale"),
        ({"torch_autocast": {"enabled": "yes"}}, "must be true or false"),
        ({"data_types": {"buffer_dtype": "int8"}}, "must be fp32"),
        ({"progressive_layer_drop": {"enabled": True}}, "progressive_layer_drop"),
        ({"zero": {"leaf_module": {"klasses": []}}}, "no key klasses"),
        ({"scheduler": {"type": "Warmup"}}, "scheduler.type = 'Warmup' must be"),
        ({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 0}}}, "total_num"),
        ({"units": ["Blok"]}, "no module that matches 'Blok'"),
    ],
)
@ranks()
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(zerod.UsageError, match=message):
        start(Net(), 3, **settings)


@ranks(1)
def test_a_meta_parameter_is_named():
    with pytest.raises(zerod.UsageError, match="weight is on the meta device"):
        start(nn.Linear(2, 2, device="meta"), 3)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@ranks()
def test_compiled_units_train_alike(stage):
    model = Net()
    reference = trained_plainly(model)
    engine = start(model, stage)
    engine.compile(backend="aot_eager")
    assert_alike(train(engine).module, reference)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
@pytest.mark.parametrize("way", ["script", pytest.param("compile", marks=pytest.mark.slow)])
@ranks()
def test_a_model_may_come_compiled(way):
    model = Net()
    reference = trained_plainly(model)
    if way == "script":
        model.blocks[1] = torch.jit.script(model.blocks[1])
    train(start(model if way == "script" else torch.compile(model, backend="aot_eager"), 3))
    assert_alike(model, reference)
