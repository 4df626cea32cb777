"""DeepSpeed's modules. Any of them can be imported, and what zerod lacks raises when it is used."""

import collections
import enum
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

import zerod
from zerod import _C, layers, ops, utils, zero, zero_to_fp32
from zerod.engine_optimizer import EngineOptimizer
from zerod.stand_in import frameworks
from zerod.tensors import map_tensors


class LackingError(_C.UsageError, NotImplementedError, AttributeError):
    """An AttributeError too, so that hasattr() says no."""


class _Lacking(type):
    """Of a class that can be imported and derived from, and no more."""

    path: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise LackingError(f"{cls.path} is a part of DeepSpeed that zerod does not have")

    def __getattr__(cls, name: str) -> NoReturn:
        raise LackingError(f"{cls.path} is a part of DeepSpeed that zerod does not have")


def _builder(name: str, is_there: bool) -> type:
    """DeepSpeed compiles an operation when its builder loads it. zerod's are there already."""

    def load(*args: object, **kwargs: object) -> None:
        if not is_there:
            raise LackingError(f"zerod does not have DeepSpeed's operation {name}")

    return type(name, (), {"NAME": name, "is_compatible": lambda *args: is_there, "load": load})


def _torch_is(min_version: object = 0, max_version: object = 1000) -> bool:
    def release(version: object) -> list[int]:
        return [int(number) for number in str(version).split(".")[:2]]

    return release(min_version) <= release(torch.__version__) <= release(max_version)


_OPERATIONS = {
    "CPUAdam": "cpu_adam",
    "CPUAdagrad": "cpu_adagrad",
    "CPULion": "cpu_lion",
    "FusedAdam": "fused_adam",
    "FusedLamb": "fused_lamb",
    "FusedLion": "fused_lion",
}
_BUILDERS = {f"{kind}Builder": _builder(name, True) for kind, name in _OPERATIONS.items()} | {
    f"{kind}Builder": _builder(kind, False) for kind in ("AsyncIO", "Inference")
}
_VERSION = importlib.metadata.version("deepspeed")
_N = SimpleNamespace

# Constants for the words of a config.
_SCHEDULE_KEYS = """
    cos_min_ratio cycle_first_stair_count cycle_first_step_size cycle_max_lr cycle_max_mom
    cycle_min_lr cycle_min_mom cycle_second_stair_count cycle_second_step_size decay_lr_rate
    decay_mom_rate decay_step_size lr_range_test_min_lr lr_range_test_staircase
    lr_range_test_step_rate lr_range_test_step_size total_num_steps warmup_max_lr warmup_min_lr
    warmup_min_ratio warmup_num_steps warmup_type
"""
_SCHEDULE_WORDS = _N(
    **{key.upper(): key for key in _SCHEDULE_KEYS.split()},
    LR_RANGE_TEST="LRRangeTest",
    ONE_CYCLE="OneCycle",
    WARMUP_LR="WarmupLR",
    WARMUP_DECAY_LR="WarmupDecayLR",
    WARMUP_COSINE_LR="WarmupCosineLR",
    WARMUP_LOG_RATE="log",
    WARMUP_LINEAR_RATE="linear",
)
_OPTIMIZER_WORDS = _N(
    **{
        f"{name.upper()}_OPTIMIZER": name
        for name in ("adam", "adamw", "adagrad", "lamb", "lion", "muon")
    }
)


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


# Where each module's names are looked up, in order.
_MODULES: dict[str, Sequence[object]] = {
    "": [
        _N(__version__=_VERSION, dist=zerod.comm, logger=utils.logger, log_dist=utils.log_dist),
        zerod,
    ],
    "accelerator": [zerod.accelerator, _N(is_current_accelerator_supported=lambda: True)],
    "accelerator.real_accelerator": [zerod.accelerator],
    "checkpoint.utils": [
        _N(
            clone_tensors_for_torch_save=lambda item, device="cpu": map_tensors(
                lambda tensor: tensor.detach().to(device, copy=True), item
            )
        )
    ],
    "checkpointing": [zerod.checkpointing],
    "comm": [zerod.comm],
    "comm.comm": [zerod.comm],
    "git_version_info": [_N(version=_VERSION, torch_info=collections.defaultdict(lambda: "0.0"))],
    "launcher.runner": [_N(DEEPSPEED_ENVIRONMENT_NAME=".deepspeed_env")],
    "ops": [
        _N(
            __compatible_ops__=collections.defaultdict(
                bool, dict.fromkeys(_OPERATIONS.values(), True)
            )
        )
    ],
    "ops.adagrad": [ops.adagrad],
    "ops.adam": [ops.adam],
    "ops.adam.cpu_adam": [ops.adam],
    "ops.adam.fused_adam": [ops.adam],
    "ops.aio": [_N(AsyncIOBuilder=_BUILDERS["AsyncIOBuilder"])],
    "ops.lamb": [ops.lamb],
    "ops.lion": [ops.lion],
    "ops.op_builder": [_N(**_BUILDERS)],
    "runtime.activation_checkpointing.checkpointing": [zerod.checkpointing],
    "runtime.base_optimizer": [
        _N(DeepSpeedOptimizer=EngineOptimizer, ZeROOptimizer=EngineOptimizer)
    ],
    "runtime.config": [_OPTIMIZER_WORDS],
    "runtime.dataloader": [_N(RepeatingLoader=utils.RepeatingLoader)],
    "runtime.engine": [_N(DeepSpeedEngine=zerod.Engine)],
    "runtime.lr_schedules": [zerod.lr_schedules, _SCHEDULE_WORDS],
    "runtime.swap_tensor": [_N(MIN_SWAPPABLE_BYTES=1 << 20)],
    "runtime.utils": [_N(see_memory_usage=utils.see_memory_usage)],
    "runtime.zero": [zero],
    "runtime.zero.linear": [
        layers,
        _N(zero3_linear_wrap=layers.linear, LinearModuleForZeroStage3=layers.Linear),
    ],
    "runtime.zero.offload_config": [_N(OffloadDeviceEnum=OffloadDeviceEnum)],
    "runtime.zero.partition_parameters": [zero, zerod.accelerator],
    "runtime.zero.stage3": [_N(DeepSpeedZeroOptimizer_Stage3=EngineOptimizer)],
    "runtime.zero.stage_1_and_2": [_N(DeepSpeedZeroOptimizer=EngineOptimizer)],
    "runtime.zero.tiling": [layers],
    "utils": [utils],
    "utils.logging": [utils],
    "utils.tensor_fragment": [utils],
    "utils.torch": [_N(required_torch_version=_torch_is)],
    "utils.z3_leaf_module": [utils],
    "utils.zero_to_fp32": [zero_to_fp32],
    "zero": [zero],
    "zero.partition_parameters": [zero],
}


def _fill(module: ModuleType) -> None:
    own = module.__name__.partition(".")[2]

    def find(name: str) -> Any:
        path = f"{own}.{name}".lstrip(".")
        is_module = any(f"{key}.".startswith(f"{path}.") for key in _MODULES)
        for source in _MODULES.get(own, ()):
            if name.startswith("__") and not (isinstance(source, _N) and name in vars(source)):
                continue  # Not the __file__ of one of our modules, say.
            found = getattr(source, name, None)
            if found is not None and not (is_module and isinstance(found, (ModuleType, _N))):
                return found
        if is_module:
            return importlib.import_module(f"deepspeed.{path}")
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(module).setdefault(name, _Lacking(name, (), {"path": f"deepspeed.{path}"}))

    vars(module)["__getattr__"] = find


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: object, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.startswith("deepspeed.")
            else None
        )

    def exec_module(self, module: ModuleType) -> None:
        _fill(module)


def install() -> None:
    _fill(sys.modules["deepspeed"])
    sys.meta_path.insert(0, _Finder())
    frameworks.adapt()
