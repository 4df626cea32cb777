"""ZeRO for any torch.nn.Module, with DeepSpeed's names. docs/python.md is the guide."""

import pkgutil
import sys

import torch

# In a checkout, what is compiled lies in the build's folder.
__path__ = pkgutil.extend_path(__path__, __name__)

from zerod._built_for import TORCH as _TORCH

if torch.__version__ != _TORCH:
    raise ImportError(
        f"zerod was built for PyTorch {_TORCH}, and this is PyTorch {torch.__version__}. Build it "
        "again: pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE"
    )

from zerod import _C, accelerator, checkpointing, comm, lr_schedules, ops, utils, zero
from zerod._C import (
    DamagedCheckpointError,
    DivergedError,
    Error,
    NoCheckpointError,
    PeerLostError,
    SaveError,
    UsageError,
)
from zerod.accelerator import get_accelerator
from zerod.client import CallError, Client
from zerod.comm import init_distributed
from zerod.engine import Engine
from zerod.entry import add_config_arguments, initialize
from zerod.layers import Fp8Linear, TiledLinear, linear
from zerod.program import Dataset, Program

__version__ = _C.version
DeepSpeedEngine = Engine
# In DeepSpeed these are modules, so they can be imported from.
sys.modules.update({f"zerod.ops.{name}": vars(ops)[name] for name in ("adagrad", "adam", "lion")})
sys.modules["zerod.utils.zero_to_fp32"] = utils.zero_to_fp32

__all__ = [
    "CallError",
    "Client",
    "DamagedCheckpointError",
    "Dataset",
    "DeepSpeedEngine",
    "DivergedError",
    "Engine",
    "Error",
    "Fp8Linear",
    "NoCheckpointError",
    "PeerLostError",
    "Program",
    "SaveError",
    "TiledLinear",
    "UsageError",
    "accelerator",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "linear",
    "lr_schedules",
    "ops",
    "utils",
    "zero",
]
