"""The optimizer that initialize() returns."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from zerod import _C

if TYPE_CHECKING:
    from zerod.engine import Engine


def settings_of(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


class LossScaler:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        config = engine._config.parsed.loss_scale
        self.dynamic, self.scale_window, self.min_scale = (
            config.dynamic,
            config.window,
            config.minimum,
        )

    @property
    def cur_scale(self) -> float:
        return self._engine._native.loss_scale

    loss_scale = cur_scale

    @property
    def cur_iter(self) -> int:
        return self._engine._native.steps


class EngineOptimizer(torch.optim.Optimizer):
    """Its groups are those of `optimizer`, the user's or the config's. The engine has the state."""

    def __init__(self, engine: "Engine", optimizer: torch.optim.Optimizer) -> None:
        self._engine = engine
        self.optimizer = optimizer
        self.overflow = False
        self.loss_scaler = LossScaler(engine)
        self.dynamic_loss_scale = self.loss_scaler.dynamic

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    cur_scale = loss_scale

    def needs_scaler(self) -> bool:
        return self._engine.fp16_enabled()

    @property
    def parameter_offload(self) -> SimpleNamespace:
        """TRL takes DeepSpeed's hooks off from here while all is gathered. Ours may stay."""
        module = self._engine.module
        vars(module).setdefault("ds_external_parameters", tuple)
        return SimpleNamespace(
            module=module, forward_hooks=[], backward_hooks=[], _register_deepspeed_module=id
        )

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self._engine.backward(loss, retain_graph, scale_wrt_gas=False)

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        """Updates at once, whatever the accumulation boundary, and leaves the schedule alone."""
        if closure is not None:
            raise _C.UsageError("an engine's optimizer takes no closure")
        self._engine._update()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The groups' settings only."""
        return {"state": {}, "param_groups": settings_of(self.optimizer)}

    def load_state_dict(self, state_dict: object) -> None:
        raise _C.UsageError(
            "an optimizer's state is sharded, and in no state dict. Use the engine's "
            "save_checkpoint() and load_checkpoint()"
        )

    def add_param_group(self, param_group: object) -> None:
        raise _C.UsageError("an engine's optimizer takes no more groups: give initialize() all")
