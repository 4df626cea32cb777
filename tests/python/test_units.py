"""Stage 3 on modules that know nothing of it."""

import copy
import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from support import (
    WIDTH,
    Block,
    Net,
    assert_alike,
    batch,
    bits,
    ranks,
    run_ranks,
    start,
    train,
    trained_plainly,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerod
from zerod.units import Units

CHECKPOINTS = {
    "none": lambda block, x: block(x),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "deepspeed's": zerod.checkpointing.checkpoint,
    "of a part": lambda block, x: x + checkpoint(block.mlp, block.norm(x), use_reentrant=True),
    "nested": lambda block, x: checkpoint(
        functools.partial(checkpoint, block, use_reentrant=True), x, use_reentrant=True
    ),
}


def gathered(model):
    return [i for i, block in enumerate(model.blocks) if next(block.mlp.parameters()).numel() > 0]


@pytest.mark.parametrize("kind", CHECKPOINTS)
@ranks()
def test_few_blocks_are_gathered_at_a_time_under_any_checkpointing(kind, capfd):
    model, seen = Net(call=CHECKPOINTS[kind]), []
    reference = trained_plainly(model)

    def look(module, args, output):
        seen.append(gathered(model))
        if output.requires_grad:
            output.register_hook(lambda _: seen.append(gathered(model)))

    for block in model.blocks:
        block.mlp[1].register_forward_hook(look)
    train(start(model, 3))
    assert {tuple(blocks) for blocks in seen} >= {(0,), (1,), (2,), (3,)}
    assert max(map(len, seen)) <= 2
    assert gathered(model) == []
    assert "never ran" not in capfd.readouterr().err
    assert_alike(model, reference)


def test_checkpointing_changes_no_bit():
    def run(kind, stage):
        model = Net(lambda: Block(dropout=0.3), CHECKPOINTS[kind])
        return bits(train(start(model, stage, zerod={"reproducible": True})).module)

    kinds = ["none", "reentrant", "non-reentrant", "nested"]
    assert len({run_ranks(2, functools.partial(run, k, s))[0] for k in kinds for s in (2, 3)}) == 1


class Mixture(nn.Module):
    """It runs one expert, which the input chooses, so ranks differ."""

    def __init__(self, name="experts"):
        super().__init__()
        self.name = name
        self.embed = nn.Embedding(11, WIDTH)
        self.add_module(name, nn.ModuleList(Block() for _ in range(5)))

    def forward(self, tokens):
        return getattr(self, self.name)[int(tokens.sum()) % 5](self.embed(tokens)).square().mean()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", ["experts", "branches"])
@ranks()
def test_ranks_may_run_different_experts(stage, name):
    assert any(batch(step, 0).sum() % 5 != batch(step, 1).sum() % 5 for step in range(3))
    model = Mixture(name)
    reference = trained_plainly(model)
    if name == "branches":
        zerod.utils.set_z3_leaf_modules(model, [Mixture])
    assert_alike(train(start(model, stage)).module, reference)


@ranks()
def test_ranks_that_run_different_units_get_an_error():
    engine = start(Mixture("branches"), 3, zero={"stage3_prefetch_bucket_size": 0})
    with pytest.raises(zerod.Error, match="branches.0.*branches.1|branches.1.*branches.0"):
        engine(torch.tensor([[dist.get_rank()]]))


def test_units_are_the_members_of_the_outermost_lists():
    assert Units(Net(), None).names[1:] == [f"blocks.{i}" for i in range(4)]
    assert Units(Net(), ["blocks.[01].mlp", nn.Embedding]).names[1:] == [
        "embed",
        "blocks.0.mlp",
        "blocks.1.mlp",
    ]
    # A member that is most of the model is divided too.
    names = Units(nn.Sequential(Net(), nn.ReLU(), nn.Linear(1, 1)), None).names
    assert names[1:] == ["0", *(f"0.blocks.{i}" for i in range(4)), "2"]


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor


class OddBlock(Block):
    def forward(self, x):
        return {"result": Result(super().forward(x)), "row": self.mlp[0].weight[0]}


class Borrower(Net):
    """It uses its blocks' parameters outside their forward."""

    def __init__(self):
        super().__init__(OddBlock)

    def forward(self, tokens):
        x = self.embed(tokens) + self.blocks[3].mlp[0].weight[1]
        for block in self.blocks:
            output = block(x)
            x = output["result"].hidden * output["row"]
        return nn.functional.linear(x, self.blocks[0].mlp[0].weight).square().mean()


@ranks()
def test_parameters_may_be_borrowed_and_returned():
    model = Borrower()
    reference = trained_plainly(model)
    assert_alike(train(start(model, 3)).module, reference)


@ranks()
def test_any_part_can_be_called_from_outside():
    model, x = Net(), torch.randn(2, WIDTH)
    reference = copy.deepcopy(model)
    start(model, 3)
    start(reference, 0)  # Unsharded, and with the same kernel for its products.
    assert torch.equal(model.head(x), reference.head(x))
    assert torch.equal(model.blocks[2].mlp(x), reference.blocks[2].mlp(x))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@ranks()
def test_training_goes_on_after_a_forward_that_failed(error):
    model = Net()
    reference = trained_plainly(model)
    engine = start(model, 3)

    def fail(*args):
        raise error

    with model.blocks[1].norm.register_forward_hook(fail), pytest.raises(error):
        engine(batch(0, 0))
    assert gathered(model) == []
    assert_alike(train(engine).module, reference)


@ranks()
def test_pytorchs_own_transformer_and_lstm():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(11, WIDTH)
            self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
            self.transformer = nn.Transformer(WIDTH, 2, 2, 2, 16, dropout=0, batch_first=True)

        def forward(self, tokens):
            x = self.lstm(self.embed(tokens))[0]
            return (self.transformer(x, x) * x).mean()

    model = Model()
    reference = trained_plainly(model)
    assert_alike(train(start(model, 3)).module, reference)
