"""How an engine runs a torch.optim.Optimizer: on the fused kernel, or on a rank's flat pieces."""

import collections
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zerod import _C, ops
from zerod.parameters import record_of

_Kind = _C.UpdateKind
_FUSED: dict[type, _Kind] = {
    torch.optim.Adam: _Kind.adam,
    torch.optim.AdamW: _Kind.adamw,
    torch.optim.SGD: _Kind.sgd,
    torch.optim.Adagrad: _Kind.adagrad,
    torch.optim.Muon: _Kind.muon,
}
# Settings that the kernel has only at these values.
_FIXED: dict[str, tuple[object, ...]] = {
    "amsgrad": (False, None),
    "maximize": (False, None),
    "ns_coefficients": ((3.4445, -4.775, 2.0315),),
    "ns_steps": (5,),
    "adjust_lr_fn": (None, "original"),
}
# The keys of a parameter group that each kind reads, besides lr and weight_decay.
_KEYS = {
    _Kind.adam: ("betas", "eps", "bias_correction"),
    _Kind.adamw: ("betas", "eps", "bias_correction"),
    _Kind.adamw8bit: ("betas", "eps", "bias_correction"),
    _Kind.lamb: ("betas", "eps", "bias_correction", "min_coeff", "max_coeff"),
    _Kind.muon: ("momentum", "nesterov"),
    _Kind.lion: ("betas",),
    _Kind.sgd: ("momentum", "dampening", "nesterov"),
    _Kind.adagrad: ("eps", "lr_decay", "initial_accumulator_value"),
}


def _settings(update: _C.Update) -> dict[str, Any]:
    return {key: getattr(update, key) for key in ("lr", "weight_decay", *_KEYS[update.kind])}


def from_config(update: _C.Update, params: list[Any], model: nn.Module) -> Optimizer:
    if update.kind != _Kind.muon:
        return ops.KernelOptimizer(params, update.kind, **_settings(update))
    # As in DeepSpeed, each group becomes two: Muon's matrices, and then AdamW's rest.
    names = {parameter: name for name, parameter in model.named_parameters()}
    halves = []
    for group in params if isinstance(params[0], dict) else [{"params": params}]:
        members = [p for p in group["params"] if p.requires_grad]
        own = {
            p: update.for_parameter(names.get(p, ""), len((record_of(p) or p).shape))
            for p in members
        }
        for kind in _Kind.muon, _Kind.adamw:
            if half := [p for p in members if own[p].kind == kind]:
                halves.append(
                    _settings(own[half[0]])
                    | group
                    | {"params": half, "use_muon": kind == _Kind.muon}
                )
    return ops.KernelOptimizer(halves, update.kind)


def _kind_of(optimizer: Optimizer) -> _Kind | None:
    if isinstance(optimizer, ops.KernelOptimizer):
        return optimizer.kind
    kind = type(optimizer)
    if kind.__module__ == "bitsandbytes.optim.adamw":
        return {8: _Kind.adamw8bit, 32: _Kind.adamw}.get(vars(optimizer)["args"].optim_bits)
    return _FUSED.get(kind)


def fused_updates(optimizer: Optimizer) -> list[_C.Update] | None:
    """Each group's current settings, if the fused kernel does just what `optimizer` does."""
    kind = _kind_of(optimizer)
    if kind is None or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return None
    updates = []
    for group in optimizer.param_groups:
        if any(group[key] not in values for key, values in _FIXED.items() if key in group):
            return None
        update = _C.Update()
        is_adamw = (kind == _Kind.muon and not group.get("use_muon", True)) or (
            type(optimizer) is torch.optim.Adam and group.get("decoupled_weight_decay")
        )
        update.kind = _Kind.adamw if is_adamw else kind
        for key in ("lr", "weight_decay", *_KEYS[update.kind]):
            if key in group:
                setattr(update, key, group[key])
        updates.append(update)
    return updates


def require_unused(optimizer: Optimizer) -> None:
    if any(state and float(state.get("step", 1)) > 0 for state in optimizer.state.values()):
        raise _C.UsageError(
            f"this {type(optimizer).__name__} has state already, which an engine would lose. Give "
            "initialize() a new one, and resume with load_checkpoint()"
        )
    optimizer.state.clear()


def _rehearse(
    optimizer: Optimizer, group: dict[str, Any], cut: bool
) -> tuple[Tensor, dict[str, Any]]:
    """Steps a copy of `optimizer` on a matrix, whole or in pieces. Returns it and its state."""
    numbers = torch.Generator().manual_seed(0)
    matrix, *gradients = torch.randn(4, 6, 10, generator=numbers, dtype=torch.float32, device="cpu")

    def parts(whole: Tensor) -> list[Tensor]:
        return list(whole.view(-1).tensor_split([23])) if cut else [whole]

    weights = [part.detach().requires_grad_() for part in parts(matrix)]
    probe = object.__new__(type(optimizer))
    vars(probe).update(
        vars(optimizer),
        state=collections.defaultdict(dict),
        param_groups=[group | {"params": weights, "lr": 0.01}],
        _optimizer_step_pre_hooks={},
        _optimizer_step_post_hooks={},
    )
    with torch.random.fork_rng([]):
        for gradient in gradients:
            for weight, part in zip(weights, parts(gradient), strict=True):
                weight.grad = part
            type(optimizer).step(probe)
    return matrix, probe.state[weights[0]]


def _is_slot(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


class PieceUpdate:
    """Runs an optimizer on this rank's piece of each parameter. The engine calls its methods."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._pieces: dict[Tensor, Tensor] = {}
        self._specimens: dict[Tensor, dict[str, Any]] = {}  # What a parameter's state is like.
        for group in optimizer.param_groups:
            specimen = self._require_elementwise(group)
            self._specimens.update(dict.fromkeys(group["params"], specimen))

    def _require_elementwise(self, group: dict[str, Any]) -> dict[str, Any]:
        refusal = _C.UsageError(
            f"{type(self._optimizer).__name__} cannot be sharded: it does not update the flat "
            "pieces of a matrix as it does the matrix"
        )
        try:
            whole, _ = _rehearse(self._optimizer, group, cut=False)
            pieces, state = _rehearse(self._optimizer, group, cut=True)
        except Exception as error:
            raise refusal from error
        if not torch.allclose(whole, pieces, rtol=0, atol=1e-6):
            raise refusal
        return state

    def take_pieces(self, pieces: list[tuple[Tensor, Tensor]]) -> None:
        self._pieces = {parameter: piece.requires_grad_() for parameter, piece in pieces}
        for group in self._optimizer.param_groups:
            group["params"] = [self._pieces[p] for p in group["params"] if p in self._pieces]
            group.pop("param_names", None)

    def step(self, gradients: list[tuple[Tensor, Tensor]]) -> None:
        for parameter, gradient in gradients:
            self._pieces[parameter].grad = gradient
        self._optimizer.step()
        for piece in self._pieces.values():
            piece.grad = None

    def slots(self, parameter: Tensor) -> set[str]:
        return {key for key, value in self._specimens[parameter].items() if _is_slot(value)}

    def save(self, parameter: Tensor) -> tuple[dict[str, Tensor], dict[str, float]]:
        state = self._optimizer.state.get(self._pieces[parameter], {})
        numbers = {
            key: float(value)
            for key, value in state.items()
            if not _is_slot(value) and value is not None
        }
        if "step" in numbers:
            numbers["step"] = int(numbers["step"])
        return {key: value for key, value in state.items() if _is_slot(value)}, numbers

    def load(self, parameter: Tensor, slots: dict[str, Tensor], numbers: dict[str, float]) -> None:
        piece = self._pieces[parameter]
        self._optimizer.state.pop(piece, None)
        if not slots:
            return
        state = self._optimizer.state[piece] = dict[str, Any](self._specimens[parameter]) | slots
        for key in numbers.keys() & state.keys():
            like = state[key]
            state[key] = (
                like.new_tensor(numbers[key])
                if isinstance(like, Tensor)
                else type(like)(numbers[key])
            )
