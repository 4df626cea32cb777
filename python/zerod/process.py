"""What the engines of one process share: its device, its peers, and perhaps a coordinator."""

import contextlib
import functools
import itertools
import os
import sys
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist

from zerod import _C

# These are set in a script that a coordinator runs.
coordinator: _C.Coordinator | None = None
address: str | None = None  # Where this rank listens for its peers.
log: TextIO | None = None  # The rank's, if standard error is not that.

_world: _C.World | None = None
_group: object = None  # The default process group that `_world` was made from, if any.
_worlds = itertools.count()


def local_rank() -> int:
    return max(int(os.environ.get("LOCAL_RANK", "0")), 0)


def device() -> torch.device:
    return _C.choose_device(os.environ.get("ZEROD_DEVICE") or "auto", local_rank())


def confine(*also_readable: str) -> None:
    """Under a worker that has roots, starts this program again within them. Call it first."""
    # Threads that exist cannot be confined, and an exec ends them.
    readable = [
        sys.prefix,
        sys.base_prefix,
        *filter(None, sys.path[1:]),
        *also_readable,
        "/etc/passwd",
    ]
    if _C.confine_for_exec([*readable, *sys.modules["zerod"].__path__]):
        os.environ["TMPDIR"] = "/dev/shm"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    if "ZEROD_CONFINED" in os.environ:
        _remove_stale_openmp_files()
        os.register_at_fork(before=_remove_stale_openmp_files)


def _remove_stale_openmp_files() -> None:
    """See host/openmp.h. If a killed process has left one under a new child's id, LLVM's OpenMP
    reads that child's memory map. A confined rank's child may not, and would abort."""
    for file in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_[0-9]*_{os.getuid()}"):
        if not os.path.exists(f"/proc/{file.name.split('_')[-2]}"):
            with contextlib.suppress(OSError):
                file.unlink()


@functools.cache
def say(text: str) -> None:
    """Once, and on rank 0."""
    if (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))) == 0:
        print(f"zerod: {text}", file=sys.stderr, flush=True)


def use_world(given: _C.World) -> None:
    global _world, _group
    _world, _group = given, dist.group.WORLD


def has_world() -> bool:
    return _world is not None and _group is dist.group.WORLD


def has_lost_peer() -> bool:
    return _world is not None and _world.has_lost_peer


def world() -> _C.World:
    """The ranks of torch.distributed's default group. The first call is collective."""
    if _world is not None and has_world():
        return _world
    group = dist.group.WORLD
    assert group is not None, "comm.init_distributed() comes first"
    launched = int(os.environ.get("WORLD_SIZE", group.size()))
    if group.size() == 1 and launched > 1:
        raise _C.UsageError(
            f"the launcher started {launched} ranks, but this process made a group of itself alone"
        )
    own = device()
    nccl = group._get_backend(own) if own.type == "cuda" and "nccl" in dist.get_backend() else None
    master = os.environ.get("MASTER_ADDR", "localhost")
    is_local = master in ("localhost", "::1") or master.startswith("127.")
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"zerod/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{next(_worlds)}"
    store = dist.distributed_c10d._get_default_store()
    listen = address or ("127.0.0.1" if is_local else "")
    use_world(_C.World(store, prefix, group.rank(), group.size(), local_rank(), listen, own, nccl))
    if own.type == "cpu":
        _C.install_tensor_heap()
    return world()
