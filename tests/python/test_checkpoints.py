"""Saving and loading."""

import pathlib

import pytest
import torch
import torch.distributed as dist
from support import Net, batch, bits, own_batch, ranks, run_ranks, start, train, weights

import zerod
from zerod.utils import zero_to_fp32

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


class Counting(Net):
    """Its forward replaces a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.note = ""

    def forward(self, tokens):
        self.calls = self.calls + 1
        return super().forward(tokens)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_any_ranks_and_stage_go_on_with_the_same_bits(tmp_path):
    def run(stage, steps, save=False):
        settings = {"train_batch_size": 12, "accumulate": None, "zerod": {"reproducible": True}}
        engine = start(Net(), stage, precision="fp16", **settings)
        engine.load_checkpoint(tmp_path)
        while engine.global_steps < steps:
            engine.backward(engine(batch(engine.global_steps, engine.micro_batch())))
            engine.step()
        if save:
            engine.save_checkpoint(tmp_path)
        return bits(engine.module)

    expected = run_ranks(1, lambda: run(0, 4))[0]
    run_ranks(2, lambda: run(3, 2, save=True))
    assert (tmp_path / "latest").read_text() == "global_step2"
    assert run_ranks(3, lambda: run(2, 4)) == [expected] * 3


@ranks()
def test_tags_client_state_buffers_and_extra_state(tmp_path):
    engine = train(start(Counting(), 3), 1)
    engine.module.note = "first"
    engine.save_checkpoint(tmp_path, "best", {"place": pathlib.Path("a"), "rank": dist.get_rank()})
    best = bits(engine.module)
    train(engine, 1).save_checkpoint(tmp_path)
    engine.save_checkpoint(tmp_path, 7, save_latest=False)

    other = start(Counting(), 2)
    assert other.load_checkpoint(tmp_path)[0] == str(tmp_path / "global_step2")
    assert (other.global_steps, other.module.calls) == (2, 2)
    _, state = other.load_checkpoint(tmp_path, "best")
    assert (state["place"], state["rank"], other.global_steps) == (pathlib.Path("a"), 0, 1)
    assert (bits(other.module), other.module.note) == (best, "first")
    assert (
        other.load_checkpoint(tmp_path, "missing")
        == other.load_checkpoint(tmp_path / "none")
        == (None, None)
    )

    fresh = start(Counting(), 1)
    fresh.load_checkpoint(tmp_path, "best", load_module_only=True)
    assert (bits(fresh.module), fresh.global_steps) == (best, 0)
    assert not zerod.utils.safe_get_full_optimizer_state(fresh.module.embed.weight, "exp_avg").any()


@ranks()
def test_a_load_drops_the_gradients_of_the_step_under_way(tmp_path):
    engine = train(start(Net(), 2, accumulate=2), 1)
    engine.backward(engine(own_batch(9)))
    engine.step()
    engine.save_checkpoint(tmp_path)
    other = start(Net(), 2, accumulate=2)
    for each in engine, other:
        each.load_checkpoint(tmp_path)
    assert bits(train(engine).module) == bits(train(other).module)


@ranks()
def test_frozen_parameters_can_be_left_out(tmp_path):
    model = Net()
    model.embed.requires_grad_(False)
    engine = train(start(model, 3))
    engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
    assert "embed.weight" not in zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path)
    with pytest.raises(zerod.UsageError, match="Only in the module: embed.weight"):
        engine.load_checkpoint(tmp_path)
    assert engine.load_checkpoint(tmp_path, load_module_strict=False)[0]


@ranks()
def test_consolidated_state_dicts_load_into_a_plain_model(tmp_path):
    engine = train(start(Net(), 3, precision="bf16"))
    masters = weights(engine.module)
    engine.save_checkpoint(tmp_path)
    assert engine.save_16bit_model(tmp_path / "half")
    assert (engine._zero3_consolidated_16bit_state_dict() is None) == (dist.get_rank() > 0)

    half = torch.load(tmp_path / "half" / "pytorch_model.bin")
    assert half["head.weight"].data_ptr() == half["embed.weight"].data_ptr()
    rounded = {name: value.bfloat16() for name, value in masters.items()}
    torch.testing.assert_close({name: half[name] for name in masters}, rounded, rtol=0, atol=0)
    copied = zero_to_fp32.load_state_dict_from_zero_checkpoint(engine.module, tmp_path)
    torch.testing.assert_close(weights(copied), rounded, rtol=0, atol=0)
    out = tmp_path / f"full{dist.get_rank()}"
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path, out)
    plain = Net()
    plain.load_state_dict(torch.load(out / "pytorch_model.bin"))
    torch.testing.assert_close(weights(plain), masters, rtol=0, atol=0)


@ranks(1)
def test_a_damaged_or_foreign_checkpoint_is_an_error(tmp_path):
    engine = start(Net(), 2)
    engine.save_checkpoint(tmp_path, "a")
    shard = next((tmp_path / "a").glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(zerod.DamagedCheckpointError):
        engine.load_checkpoint(tmp_path)
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(zerod.DamagedCheckpointError, match="model_states.pt cannot be read"):
        engine.load_checkpoint(tmp_path, "b")


@ranks()
def test_format_1_of_the_python_state_still_loads():
    model = torch.nn.Linear(2, 1)
    engine = start(model, 3)
    _, state = engine.load_checkpoint(FIXTURES / "python_checkpoint_v1")
    assert (state["epoch"], engine.global_steps, engine.get_lr()) == (5, 1, [0.5])
    assert weights(model)["weight"].tolist() == [[0.5, 1.5]]
