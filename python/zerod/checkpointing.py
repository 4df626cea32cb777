"""deepspeed.checkpointing: activation checkpointing, by torch.utils.checkpoint."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from zerod import _C, config, process

_on_cpu: bool | None = None  # Until configure().


def configure(
    mpu_: object,
    deepspeed_config: config.Source | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    global _on_cpu
    if mpu_ is not None:
        raise _C.UsageError("zerod has no model parallelism, so it takes no mpu")
    if (
        partition_activations
        or contiguous_checkpointing
        or num_checkpoints
        or synchronize
        or profile
    ):
        process.say("of checkpointing.configure()'s options, only checkpoint_in_cpu has an effect")
    section = config.read(deepspeed_config or {}).get("activation_checkpointing") or {}
    _on_cpu = (
        bool(section.get("cpu_checkpointing")) if checkpoint_in_cpu is None else checkpoint_in_cpu
    )


def is_configured() -> bool:
    return _on_cpu is not None


def reset() -> None:
    """DeepSpeed's frees buffers that zerod does not have."""


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns function(*args), and runs it again in backward in place of keeping what it made."""
    with torch.autograd.graph.save_on_cpu() if _on_cpu else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint
