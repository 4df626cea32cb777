"""zero.Init, GatheredParameters, and the safe_get and safe_set functions."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import (
    WIDTH,
    Block,
    Net,
    assert_alike,
    batch,
    own_batch,
    ranks,
    start,
    train,
    trained_plainly,
    weights,
)
from torch import nn

import zerod
from zerod import utils
from zerod.zero import GatheredParameters, Init, ZeroParamStatus


class Initialised(Net):
    """It sets its children's weights in the ways that constructors do."""

    most_unsharded = 0

    def __init__(self):
        super().__init__()
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        self.blocks[0].norm.weight.data.fill_(0.5)
        self.apply(lambda module: isinstance(module, nn.LayerNorm) and module.bias.data.normal_())
        with torch._C.DisableTorchFunction():
            self.unsharded = sum(parameter.numel() > 0 for parameter in self.parameters())


@pytest.mark.parametrize("stage", [2, 3])
@ranks()
def test_a_model_is_built_in_shards_with_the_values_that_it_would_have_had(stage):
    reference = trained_plainly(Initialised())
    torch.manual_seed(dist.get_rank())
    with Init(), Init():
        model = Initialised()
    assert model.unsharded <= 4
    weight = model.blocks[0].mlp[0].weight
    assert (weight.shape, weight.ds_shape, weight.ds_numel) == ((0,), (13, WIDTH), 13 * WIDTH)
    assert weight.ds_tensor.numel() == weight.partition_numel() == 13 * WIDTH // 2
    assert_alike(train(start(model, stage)).module, reference)
    assert hasattr(weight, "ds_id") == (stage == 3)


@ranks()
def test_init_takes_a_module_and_the_configs_precision():
    model = Block()
    Init(model, config_dict_or_path={"bf16": {"enabled": True}, "train_batch_size": "auto"})
    assert {(p.numel(), p.dtype) for p in model.parameters()} == {(0, torch.bfloat16)}
    with pytest.raises(zerod.UsageError, match="zero_quantized_weights"):
        Init(zero_quantized_weights=True)


@pytest.mark.parametrize("with_engine", [False, True])
@ranks()
def test_only_the_modifiers_writes_last(with_engine):
    model = Net()
    reference = copy.deepcopy(model)
    Init(model)
    if with_engine:
        start(model, 3)
    weight, bias = model.blocks[0].mlp[0].weight, model.blocks[0].norm.bias
    with GatheredParameters([weight, bias, None]):
        assert weight.ds_status == ZeroParamStatus.AVAILABLE
        kept = weight.detach()
        bias.data += 1
        with GatheredParameters(weight, modifier_rank=1):
            weight.data[0] = dist.get_rank()
        assert weight[0].tolist() == [1] * WIDTH
    assert weight.ds_status == ZeroParamStatus.NOT_AVAILABLE
    assert torch.equal(kept[1:], reference.blocks[0].mlp[0].weight[1:])
    reference.blocks[0].mlp[0].weight.data[0] = 1
    assert_alike(train(start(model, 3)).module, trained_plainly(reference))


@ranks()
def test_a_write_keeps_the_master_bits_of_what_it_leaves_alone():
    model = Net()
    expected = weights(copy.deepcopy(model))
    start(model, 3, precision="bf16")
    with GatheredParameters(model.parameters(), modifier_rank=0):
        model.embed.weight.data[3] = expected["embed.weight"][3] = 2
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=0)


@ranks()
def test_a_gathered_model_runs_as_often_as_each_rank_likes():
    model = Net()
    expected, reference = model(batch(0, 0)), trained_plainly(model)
    engine = start(model, 3)
    with zerod.zero.unwrap_model_for_generation(engine), torch.no_grad():
        for _ in range(1 + 2 * dist.get_rank()):
            assert engine(batch(0, 0)) == expected
    assert_alike(train(engine).module, reference)


@ranks()
def test_a_write_that_would_be_lost_is_an_error():
    engine = start(Net(), 3)
    nn.init.zeros_(engine.module.embed.weight)
    with pytest.raises(zerod.UsageError, match="embed.weight was changed.*modifier_rank"):
        train(engine)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@ranks()
def test_gradients_and_moments_can_be_read_and_set(stage):
    model, seen = Net(), {}

    def double(model, optimizer, step):
        weight = model.embed.weight
        seen[step] = weight.grad.clone()
        weight.grad *= 2
        if step == 2:
            seen["moment"] = optimizer.state[weight]["exp_avg"].clone()
            optimizer.state[weight]["exp_avg"].zero_()

    reference = trained_plainly(model, after_backward=double)
    engine, weight = start(model, stage), model.embed.weight
    for step in range(3):
        assert utils.safe_get_full_grad(weight) is None
        engine.backward(engine(own_batch(step)))
        torch.testing.assert_close(utils.safe_get_full_grad(weight), seen[step])
        if step == 0:
            utils.safe_set_full_grad(weight, 2 * seen[step])
        else:
            utils.safe_set_local_grad(weight, 2 * utils.safe_get_local_grad(weight))
        if step == 2:
            moment = utils.safe_get_full_optimizer_state(weight, "exp_avg")
            torch.testing.assert_close(moment, seen["moment"])
            utils.safe_set_full_optimizer_state(weight, torch.zeros_like(moment), "exp_avg")
        engine.step()
    assert_alike(model, reference)

    utils.safe_set_full_fp32_param(weight, torch.ones(11, WIDTH))
    utils.safe_set_local_fp32_param(weight, utils.safe_get_local_fp32_param(weight) + 1)
    assert model.embed(torch.arange(11)).eq(2).all()
