"""DeepSpeed's learning-rate schedules. The formulas are those of the engine's config."""

import json
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from zerod import _C


class Schedule:
    """A value that is a list has an entry for each parameter group."""

    POSITIONAL: tuple[str, ...] = ()

    def __init__(
        self, optimizer: Optimizer, *args: Any, last_batch_iteration: int = -1, **params: Any
    ) -> None:
        if len(args) > len(self.POSITIONAL):
            raise TypeError(f"{type(self).__name__} takes these by position: {self.POSITIONAL}")
        self.optimizer = optimizer
        params = dict(zip(self.POSITIONAL, args, strict=False)) | params
        self._groups = [self._parse(params, i) for i in range(len(optimizer.param_groups))]
        self.step(last_batch_iteration)

    def _parse(self, params: dict[str, Any], index: int) -> _C.Config:
        groups = self.optimizer.param_groups
        own = {}
        for key, value in params.items():
            if isinstance(value, (list, tuple)) and len(value) != len(groups):
                raise ValueError(f"{key} has {len(value)} values, for {len(groups)} groups")
            own[key] = value[index] if isinstance(value, (list, tuple)) else value
        name = next(kind.__name__ for kind in type(self).__mro__ if kind in SCHEDULES.values())
        kind = "AdamW" if "betas" in groups[index] else "SGD"
        optimizer = {"type": kind, "params": {"lr": float(groups[index]["lr"])}}
        config = {"optimizer": optimizer, "scheduler": {"type": name, "params": own}}
        try:
            return _C.Config(json.dumps(config), 1)
        except _C.UsageError as error:
            raise ValueError(str(error)) from None

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for group, config in zip(self.optimizer.param_groups, self._groups, strict=True):
            lr = config.lr(last_batch_iteration + 1)
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
            if betas := config.betas(last_batch_iteration + 1):
                group["betas"] = betas

    def get_lr(self) -> list[float]:
        return [config.lr(self.last_batch_iteration + 1) for config in self._groups]

    get_last_lr = get_lr

    def get_mom(self) -> list[tuple[float, float] | None]:
        return [config.betas(self.last_batch_iteration + 1) for config in self._groups]

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, int]) -> None:
        self.step(sd["last_batch_iteration"])


class WarmupLR(Schedule):
    POSITIONAL: tuple[str, ...] = (
        "warmup_min_lr",
        "warmup_max_lr",
        "warmup_num_steps",
        "warmup_type",
    )


class WarmupDecayLR(WarmupLR):
    POSITIONAL = ("total_num_steps", *WarmupLR.POSITIONAL)


class WarmupCosineLR(Schedule):
    POSITIONAL = (
        "total_num_steps",
        "warmup_min_ratio",
        "warmup_num_steps",
        "cos_min_ratio",
        "warmup_type",
    )


class OneCycle(Schedule):
    POSITIONAL = ("cycle_min_lr", "cycle_max_lr", "decay_lr_rate", "cycle_first_step_size")


class LRRangeTest(Schedule):
    POSITIONAL = tuple(
        f"lr_range_test_{name}" for name in ("min_lr", "step_size", "step_rate", "staircase")
    )


SCHEDULES = {
    kind.__name__: kind for kind in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}
VALID_LR_SCHEDULES = list(SCHEDULES)


def from_config(section: dict[str, Any], optimizer: Optimizer) -> Any:
    """It may name one of torch.optim.lr_scheduler too."""
    kinds = vars(lr_scheduler) | SCHEDULES
    name = str(section.get("type"))
    kind = {key.lower(): value for key, value in kinds.items()}.get(name.lower())
    if not isinstance(kind, type):
        raise _C.UsageError(
            f"scheduler.type = {name!r} must be one of {', '.join(SCHEDULES)}, or of PyTorch's"
        )
    try:
        return kind(optimizer, **section.get("params") or {})
    except (TypeError, ValueError) as error:
        raise _C.UsageError(f"the config's scheduler: {error}") from None
