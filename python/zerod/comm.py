"""deepspeed.comm: torch.distributed, and a way to start it."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zerod import _C, process

get_local_rank = process.local_rank


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(dist, name)


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def all_gather_into_tensor(
    output_tensor: torch.Tensor, tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """Of any shapes, which NCCL takes and Gloo does not."""
    return dist.all_gather_into_tensor(output_tensor.view(-1), tensor.reshape(-1), group, async_op)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Makes the default process group, unless there is one. With no launcher, it is of one rank."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise _C.UsageError("dist_init_required is False, but torch.distributed is not initialized")
    if "RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ and auto_mpi_discovery:
        for ours, theirs in ("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK"):
            os.environ[ours] = os.environ[f"OMPI_COMM_WORLD_{theirs}"]
    device = process.device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = dist_backend or ("nccl" if device.type == "cuda" else "gloo")
    if backend == "nccl" and device.type == "cpu":
        process.say("this rank has no GPU, so its process group is of gloo, and not of nccl")
        backend = "gloo"
    if init_method is None and "RANK" not in os.environ and rank < 0:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, init_method, timeout, world_size, rank)


def world() -> _C.World:
    """Collective, the first time."""
    if not process.has_world():
        init_distributed()
    return process.world()
