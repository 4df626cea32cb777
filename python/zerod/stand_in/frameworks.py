"""Accelerate and Lightning expect a GPU wherever there is DeepSpeed. This lets them use a CPU."""

import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from zerod import process


def _adapt_accelerate(state: Any) -> None:
    # It would take each rank for a lone process, and give them all the same data.
    choose = state.PartialState._prepare_backend

    def choose_backend(
        self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
    ) -> Any:
        return choose(self, cpu or "LOCAL_RANK" in os.environ, sagemaker_dp, backend)

    # With cpu=True it would train without DeepSpeed, and say nothing.
    begin = state.AcceleratorState.__init__

    def begin_state(
        self: Any, mixed_precision: str | None = None, cpu: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        begin(
            self, mixed_precision, cpu and kwargs.get("deepspeed_plugin") is None, *args, **kwargs
        )

    state.PartialState._prepare_backend = choose_backend
    state.AcceleratorState.__init__ = begin_state
    # It would be cpu:0, and a move to that copies every tensor.
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")


def _adapt_lightning(strategy: Any) -> None:
    strategy.CUDAAccelerator = object
    strategy._validate_device_index_selection = lambda devices: None


_ADAPTERS: dict[str, Callable[[Any], None]] = {"accelerate.state": _adapt_accelerate} | {
    f"{package}.strategies.deepspeed": _adapt_lightning
    for package in (
        "lightning.fabric",
        "lightning.pytorch",
        "lightning_fabric",
        "pytorch_lightning",
    )
}


class _AdaptingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _ADAPTERS[module.__name__](module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec and spec.origin:
            spec.loader = _AdaptingLoader(name, spec.origin)
        return spec


def adapt() -> None:
    """Each is adapted when it is imported, if it ever is."""
    if process.device().type != "cpu":
        return
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _ADAPTERS[name](sys.modules[name])
    sys.meta_path.insert(0, _Finder())
