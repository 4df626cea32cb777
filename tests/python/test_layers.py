"""TiledLinear, the ZeRO-3 linear and the FP8 linear."""

import copy

import pytest
import torch
from support import ranks, run_ranks, start
from torch import func, nn

import zerod


@ranks()
def test_a_tiled_linear_is_its_linear_with_a_tile_gathered_at_a_time():
    linear, x = nn.Linear(23, 29), torch.randn(4, 23)
    with zerod.zero.Init():
        tiled = zerod.TiledLinear(23, 29, in_splits=2, out_splits=3, init_linear=linear)
    tiles, seen = [tile for row in tiled.linears for tile in row], []
    for tile in tiles:
        tile.register_forward_hook(
            lambda *_: seen.append(sum(next(t.parameters()).numel() > 0 for t in tiles))
        )
    engine = start(tiled, 3)
    torch.testing.assert_close(engine(x), linear(x))
    assert set(seen) == {1}
    engine.backward(engine(x).square().sum())
    linear(x).square().sum().backward()
    gradient = zerod.utils.safe_get_full_grad(tiled.linears[1][1].weight)
    torch.testing.assert_close(gradient, linear.weight.grad[10:20, 12:])


@ranks()
def test_the_linear_works_under_torch_func():
    x, weight, bias = torch.randn(5, 3, 4), torch.randn(6, 4), torch.randn(6)

    def per_row(linear):
        gradient = func.grad(lambda w, b, row: linear(row, w, b).square().sum(), argnums=(0, 1, 2))
        return func.vmap(gradient, (None, None, 0))(weight, bias, x)

    torch.testing.assert_close(per_row(zerod.linear), per_row(nn.functional.linear))

    model = nn.Sequential(zerod.layers.Linear(4, 6), nn.Tanh(), zerod.layers.Linear(6, 3))
    plain = copy.deepcopy(model)
    engine = start(model, 3)
    torch.testing.assert_close(
        *(func.grad(lambda row, m=m: m(row).sum())(x) for m in (engine, plain))
    )


@ranks()
def test_a_plain_linear_layer_keeps_all_that_it_could_do():
    model, x = (
        nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)),
        torch.randn(2, 3, 4, requires_grad=True),
    )
    plain, engine = copy.deepcopy(model), start(model, 2)
    for rows in x, x[0, 0], x[:0], x.transpose(0, 1):
        torch.testing.assert_close(engine(rows), plain(rows))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        torch.testing.assert_close(
            *(torch.autograd.forward_ad.unpack_dual(m(dual)).tangent for m in (engine, plain))
        )
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        engine(torch.ones(4, 2))

    def gradient_penalty(module):
        return torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum()

    engine.backward(gradient_penalty(engine))
    gradient_penalty(plain).backward()
    torch.testing.assert_close(
        zerod.utils.safe_get_full_grad(model[0].weight), plain[0].weight.grad
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_fp8_trains_alike_at_every_stage(precision):
    def run(stage):
        layer = zerod.Fp8Linear(32, 32)
        plain, x = nn.Linear(32, 32), torch.randn(24, 16, 32)
        plain.load_state_dict(layer.state_dict(), strict=False)
        engine = start(layer, stage, precision=precision)
        x = x.to(layer.weight.dtype)
        error = (engine(x[0]).float() - plain(x[0].float())).norm() / plain(x[0].float()).norm()
        assert 0.01 < error < 0.1  # That of 3 bits.
        losses = []
        for rows in x:
            loss = engine(rows).float().square().mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        assert layer.amax_history.dtype == torch.float32
        assert layer.amax_history.gt(0).all()
        return losses

    first, *others = (run_ranks(2, lambda stage=stage: run(stage))[0] for stage in range(4))
    assert first[-1] < first[0] / 2
    for losses in others:
        assert losses == pytest.approx(first, rel=1e-7, abs=1e-5)
