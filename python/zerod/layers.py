"""Linear layers for sharded weights."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from zerod import _C


class LinearFunctionForZeroStage3(torch.autograd.Function):
    """It saves the weight itself for backward, and no view or cast copy of it.

    A C++ autograd function cannot run under torch.func, so this one is Python.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch._C._nn.linear(input, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx._fwd_used_autocast = torch.is_autocast_enabled(output.device.type)
        ctx._dtype = output.dtype

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_input, of_weight, *of_bias = ctx.needs_input_grad
        with torch.autocast(
            gradient.device.type,
            ctx._dtype if ctx._fwd_used_autocast else None,
            enabled=ctx._fwd_used_autocast,
            cache_enabled=False,
        ):
            return (
                gradient @ weight if of_input else None,
                rows.T @ input.reshape(-1, input.shape[-1]) if of_weight else None,
                rows.sum(0) if any(of_bias) else None,
            )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The ZeRO-3 linear. It computes what torch.nn.functional.linear does."""
    result: Tensor = LinearFunctionForZeroStage3.apply(input, weight, bias)  # type: ignore[no-untyped-call]
    return result


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def forward_in_engine(layer: nn.Linear, input: Tensor) -> Tensor:
    """nn.Linear's forward, by the C++ layer, which writes its gradient into the engine's buffer."""
    weight, bias = layer.weight, layer.bias
    is_plain = (
        not torch.compiler.is_compiling()
        and not torch.overrides.has_torch_function_variadic(input, weight, bias)
        and type(input) is Tensor
        and input.layout == torch.strided
        and not input.is_nested
        and input.numel() > 0
        and input.shape[-1:] == weight.shape[1:]
        and torch.autograd.forward_ad._current_level < 0
    )
    return (_C.linear if is_plain else nn.functional.linear)(input, weight, bias)


class Fp8Linear(nn.Linear):
    """Multiplies in FP8, with delayed scaling. include/zerod/fp8.h has the details."""

    amax_history: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        history: int = 16,
        use_latest: bool = False,
        **factory: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, **factory)
        self._use_latest = use_latest
        self._product: _C.Fp8Product | None = _C.Fp8Product(history, use_latest)
        self.register_buffer("amax_history", self._product.amax_history.to(self.weight.device))

    def product(self) -> _C.Fp8Product:
        self._product = self._product or _C.Fp8Product(len(self.amax_history), self._use_latest)
        self._product.amax_history = self.amax_history
        return self._product

    def forward(self, input: Tensor) -> Tensor:
        rows = self.product()(input.reshape(-1, self.in_features), self.weight, self.bias)
        return rows.view(*input.shape[:-1], self.out_features)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_product": None}  # type: ignore[no-untyped-call,no-any-return]


def _boundaries(name: str, features: int, splits: int) -> list[int]:
    if not 1 <= splits <= features:
        raise _C.UsageError(f"{name} is {splits}, but must be from 1 to {features}")
    size, larger = divmod(features, splits)
    return [part * size + min(part, larger) for part in range(splits + 1)]


class TiledLinear(nn.Module):
    """A linear layer made of smaller ones, which stage 3 gathers one at a time."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: type[nn.Module] = nn.Linear,
        init_linear: nn.Linear | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.in_splits, self.out_splits = in_splits, out_splits
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        self.in_parts = _boundaries("in_splits", in_features, in_splits)
        self.out_parts = _boundaries("out_splits", out_features, out_splits)
        # A row's bias is in its last tile.
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(right - left, bottom - top, bias=bias and right == in_features, **kwargs)
                for left, right in itertools.pairwise(self.in_parts)
            )
            for top, bottom in itertools.pairwise(self.out_parts)
        )
        if init_linear is not None:
            self.copy_params_from(init_linear)

    @torch.no_grad()
    def copy_params_from(self, other: nn.Linear) -> None:
        from zerod.zero import GatheredParameters  # It names this class.

        with GatheredParameters(other.parameters()):
            for row, rows in zip(self.linears, itertools.pairwise(self.out_parts), strict=True):
                for tile, columns in zip(row, itertools.pairwise(self.in_parts), strict=True):
                    with GatheredParameters(tile.parameters(), modifier_rank=0):
                        tile.weight.copy_(other.weight[slice(*rows), slice(*columns)])
                        if tile.bias is not None:
                            tile.bias.copy_(other.bias[slice(*rows)])

    def forward(self, input: Any) -> Any:
        if self.input_is_already_split and self.in_splits > 1:
            inputs = input
        else:
            inputs = input.tensor_split(self.in_parts[1:-1], -1)
        rows = [
            self._add([tile(part) for tile, part in zip(row, inputs, strict=True)])
            for row in self.linears
        ]
        return self._join(rows) if self.combine_out_splits else rows

    def _add(self, terms: list[Any]) -> Any:
        return sum(terms[1:], terms[0])

    def _join(self, rows: list[Any]) -> Any:
        return torch.cat(rows, -1)


class TiledLinearReturnBias(TiledLinear):
    """For a `linear_cls` that returns its product and its bias, as Megatron's layers do."""

    def _add(self, terms: list[Any]) -> Any:
        return super()._add([product for product, _ in terms]), terms[-1][1]

    def _join(self, rows: list[Any]) -> Any:
        products, biases = zip(*rows, strict=True)
        return torch.cat(products, -1), None if biases[0] is None else torch.cat(biases, -1)
