"""A DeepSpeed config: the keys that concern only Python, and the rest for the engine."""

import copy
import functools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from zerod import _C, process

Source = dict[str, Any] | str | os.PathLike[str]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def read(source: Source) -> dict[str, Any]:
    if isinstance(source, dict):
        return source
    try:
        values: dict[str, Any] = json.loads(_C.strict_json(Path(source).read_bytes()))
    except (OSError, ValueError) as error:
        raise _C.UsageError(f"cannot read the config {source}: {error}") from None
    return values


def precision_of(values: dict[str, Any]) -> torch.dtype | None:
    """Of a config that may still have "auto" values."""
    for section, name in ("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16"):
        if (values.get(section) or {}).get("enabled") is True:
            return DTYPES[name]
    return None


def _dtype(key: str, name: object) -> torch.dtype | None:
    word = str(name).removeprefix("torch.")
    found = None if name is None else DTYPES.get(word, getattr(torch, word, None))
    if name is not None and found not in DTYPES.values():
        raise _C.UsageError(f"{key} = {name!r} must be fp32, bf16 or fp16")
    return found


def _plain(value: object) -> object:
    """For the values that a dict can have, and JSON cannot."""
    return value.item() if hasattr(value, "item") else str(value)


class Config:
    def __init__(self, source: Source, workers: int) -> None:
        self.values = read(source)
        self._rest = copy.deepcopy(self.values)
        # As in DeepSpeed, it stands for the default here. TRL leaves it so for a reference model.
        zero = self._rest.get("zero_optimization")
        if isinstance(zero, dict):
            self._rest["zero_optimization"] = {k: v for k, v in zero.items() if v != "auto"}
        for key in [key for key in self._rest if "." in key]:
            del self._rest[key]
            process.say("top-level keys with a '.' have no effect, as in DeepSpeed")
        if self._rest.get("steps_per_print") == math.inf:
            del self._rest["steps_per_print"]

        # It is checked only if it is used. To evaluate, the Trainer gives one of 0 steps.
        self.scheduler: dict[str, Any] | None = self._take("scheduler")
        self.torch_optimizer = self._take_torch_optimizer()
        self.casts_inputs = self._flag("fp16.auto_cast")
        self.drops_last = self._flag("dataloader_drop_last")
        self.counts_micro_steps = self._flag("managed_gradient_accumulation", default=True)
        names = [
            f"{start}gather_{bits}_weights_on_model_save"
            for start in ("stage3_", "")
            for bits in ("16bit", "fp16")
        ]
        asked = [self._flag(f"zero_optimization.{name}") for name in names]
        self.gathers_on_save = any(asked)
        self.leaf_modules: dict[str, list[str]] = self._take("zero_optimization.leaf_module") or {}
        self.buffer_dtype = _dtype("data_types.buffer_dtype", self._take("data_types.buffer_dtype"))
        self.autocasts = self._flag("torch_autocast.enabled")
        self.autocast_dtype = _dtype("torch_autocast.dtype", self._take("torch_autocast.dtype"))

        self.json = json.dumps(self._rest, default=_plain)
        self.parsed = _C.Config(self.json, workers)
        self.dtype = DTYPES[self.parsed.precision]
        self._check(workers)

    def without_optimizer(self) -> str:
        rest = {key: value for key, value in self._rest.items() if key != "optimizer"}
        return json.dumps(rest, default=_plain)

    def _take_torch_optimizer(self) -> Callable[[Any], torch.optim.Optimizer] | None:
        """The config may name any of torch.optim, besides those that the fused kernel has."""
        section = self._rest.get("optimizer")
        name = str(section.get("type")) if isinstance(section, dict) else ""
        kind = getattr(torch.optim, name, None)
        if not isinstance(kind, type) or name.lower() in _C.UpdateKind.__members__:
            return None
        return functools.partial(kind, **self._take("optimizer").get("params") or {})

    def _take(self, path: str) -> Any:
        section, _, key = path.rpartition(".")
        holder = self._rest.get(section) if section else self._rest
        return holder.pop(key, None) if isinstance(holder, dict) else None

    def _flag(self, path: str, default: bool = False) -> bool:
        value = self._take(path)
        if value is not None and not isinstance(value, bool):
            raise _C.UsageError(f"{path} = {value!r} must be true or false")
        return default if value is None else value

    def _check(self, workers: int) -> None:
        parsed = self.parsed
        if parsed.is_for_built_in_models:
            raise _C.UsageError(
                "zerod.lora and zerod.recompute are for the built-in models. In a script, use PEFT "
                "and the model's own activation checkpointing"
            )
        if parsed.micro_batches % workers and not parsed.reproducible:
            raise _C.UsageError(
                f"train_batch_size is {parsed.micro_batches} micro-batches of {parsed.rows} rows, "
                f"which {workers} ranks cannot share evenly"
            )
        computes_in = self.autocast_dtype or torch.get_autocast_dtype(process.device().type)
        if self.autocasts and computes_in == torch.float16 and self.dtype != torch.float16:
            raise _C.UsageError(
                "torch_autocast in fp16 needs a loss scale, which only fp16.enabled gives. "
                "Use that, or the dtype bf16"
            )
