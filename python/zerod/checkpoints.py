"""An engine's checkpoints, in DeepSpeed's folders and zerod's format.

What only Python knows is the checkpoint's user state: a dict, as torch.save writes it.
"""

import contextlib
import io
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from zerod import _C, process
from zerod.engine_optimizer import settings_of
from zerod.sharding import state_of

if TYPE_CHECKING:
    from zerod.engine import Engine

Folder = str | os.PathLike[str]

_FORMAT = 1
_ADDED = ("global_samples", "ds_config", "ds_version")
COUNTERS = ("global_steps", "global_samples", "skipped_steps")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield staged
        with staged.open("rb") as file:
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def find(root: Folder, tag: object = None) -> Path | None:
    if tag is not None:
        return Path(root) / str(tag)
    for latest in Path(root) / "latest", Path(root) / "latest_universal":
        if latest.is_file():
            return Path(root) / latest.read_text().strip()
    return None


def set_latest(root: Path, tag: str) -> None:
    with replacing(root / "latest") as path:
        path.write_text(tag)


def pack(state: dict[str, Any]) -> bytes:
    packed = io.BytesIO()
    torch.save(state | {"format": _FORMAT}, packed)
    return packed.getvalue()


def unpack(user_state: bytes) -> dict[str, Any]:
    """Empty for a checkpoint that no Python engine wrote."""
    if not user_state.startswith(b"PK"):
        return {}
    state: dict[str, Any] = torch.load(io.BytesIO(user_state), "cpu", weights_only=False)
    if state["format"] > _FORMAT:
        raise _C.UsageError("a later release of zerod wrote this checkpoint")
    return state


def client_state_of(state: dict[str, Any]) -> dict[str, Any]:
    """With the keys that DeepSpeed adds, and that frameworks look for."""
    added: dict[str, Any] = {key: state[key] for key in _ADDED if key in state}
    return added | dict(state.get("client_state", {}))


def save(
    engine: "Engine",
    save_dir: Folder,
    tag: object = None,
    client_state: dict[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    """Collective. It saves rank 0's `client_state` and buffers, and no partial gradients."""
    root, name = Path(save_dir), f"global_step{engine.global_steps}" if tag is None else str(tag)
    scheduler = engine.lr_scheduler
    state = {key: getattr(engine, key) for key in COUNTERS} | {
        "client_state": client_state or {},
        "ds_config": engine.config,
        "ds_version": _C.version,
        "lr_scheduler": None if scheduler is None else scheduler.state_dict(),
        "param_groups": engine.basic_optimizer and settings_of(engine.basic_optimizer),
        "extra_state": {
            key: value
            for key, value in state_of(engine.module).items()
            if key.endswith("_extra_state")
        },
    }
    engine._native.set_buffers(engine._sharding.buffers())
    engine._native.save(root, name, pack(state), not exclude_frozen_parameters)
    if save_latest and engine.global_rank == 0:
        set_latest(root, name)
    engine._sharding.world.barrier()
    return True


def load(
    engine: "Engine",
    load_dir: Folder,
    tag: object = None,
    load_module_strict: bool | None = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
) -> tuple[str | None, dict[str, Any] | None]:
    """Collective. Returns the checkpoint's folder and client state, or Nones if there is none."""
    from zerod import deepspeed_checkpoint  # It imports this module.

    folder = find(load_dir, tag)
    if folder is None or (tag is not None and not folder.exists()):
        process.say(f"nothing is loaded: there is no {folder or Path(load_dir) / 'latest'}")
        return None, None
    optimizer = engine.basic_optimizer if load_optimizer_states and not load_module_only else None
    engine._native.set_buffers(engine._sharding.buffers())
    source = (
        deepspeed_checkpoint.open_state(folder) if deepspeed_checkpoint.is_one(folder) else folder
    )
    state = unpack(engine._native.load(source, optimizer is None, load_module_strict is not False))
    for key, value in state.get("extra_state", {}).items():
        engine.module.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
    if load_module_only:
        return str(folder), client_state_of(state)

    for key in COUNTERS:
        setattr(engine, key, state.get(key, engine._native.steps if key == "global_steps" else 0))
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    if optimizer and (groups := state.get("param_groups")):
        if len(groups) != len(optimizer.param_groups):
            raise _C.UsageError(
                f"{folder} has {len(groups)} parameter groups, and the optimizer "
                f"{len(optimizer.param_groups)}. To do without, give load_optimizer_states=False"
            )
        for group, saved in zip(optimizer.param_groups, groups, strict=True):
            group.update(saved)
    if load_lr_scheduler_states and engine.lr_scheduler is not None and state.get("lr_scheduler"):
        engine.lr_scheduler.load_state_dict(state["lr_scheduler"])
    return str(folder), client_state_of(state)
