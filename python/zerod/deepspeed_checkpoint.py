"""Presents a checkpoint of DeepSpeed's as a source of state."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zerod import _C, checkpoints, process
from zerod.foreign_files import Inert, Joined, Stored, index, is_plain, loaded

_VALUE = "value"
# The keys of a model file that are DeepSpeed's own. The rest is the client's state.
_OWN_KEYS = """
    module buffer_names optimizer param_shapes frozen_param_shapes shared_params
    frozen_param_fragments lr_scheduler data_sampler random_ltd sparse_tensor_module_names
    csr_tensor_module_names skipped_steps global_steps global_samples dp_world_size mp_world_size
    checkpoint_parallel_dimensions ds_config ds_version universal_checkpoint_info iteration
"""
_NOT_READ = {
    "*mp_rank_01_*": "tensor parallelism",
    "*expert*": "expert parallelism",
    "layer_*": "pipeline parallelism",
    "offloaded_tensors": "DeepSpeed's own NVMe files",
}


class _Slot(NamedTuple):
    """Each of the `sources` has `each` of its elements, from element `start` on."""

    sources: Sequence[Joined]
    start: int
    each: int

    def read(self, first_byte: int, out: memoryview) -> None:
        width = self.sources[0].dtype.itemsize
        while out:
            source, within = divmod(first_byte, self.each * width)
            size = min(len(out), self.each * width - within)
            self.sources[source].read(self.start * width + within, out[:size])
            first_byte, out = first_byte + size, out[size:]


def _whole(*parts: Stored) -> _Slot:
    joined = Joined(parts)
    return _Slot([joined], 0, joined.numel)


def _flat_slots(values: Stored, state: dict[str, Any]) -> dict[str, Stored]:
    slots = {key: item for key, item in state.items() if isinstance(item, Stored) and item.shape}
    if slots.keys() == {"exp_avg_sq"}:  # Of DeepSpeedCPUAdagrad.
        slots = {"sum": slots["exp_avg_sq"]}
    return slots | {_VALUE: values}


def is_one(folder: Path) -> bool:
    return any(folder.glob("*_model_states.pt"))


class _Reader:
    """It holds one file's index at a time, and keeps only where the tensors are."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tensors: dict[str, tuple[str, Sequence[int], dict[str, _Slot]]] = {}
        self.optimizer: dict[str, Any] = {}  # Rank 0's state dict.
        self.groups: list[dict[str, Any]] = []
        self.updates: int | None = None
        for pattern, what in _NOT_READ.items():
            if found := next(folder.glob(pattern), None):
                self._refuse(f"it has {what} ({found.name})")
        self._is_sharded = any(folder.glob("zero_pp_rank_*_model_states.pt"))
        self.model = index(self._model_file(0))
        if self.model.get("mp_world_size", 1) > 1:
            self._refuse(f"it has tensor parallelism, over {self.model['mp_world_size']} ranks")
        if (folder / "zero").is_dir():
            self._add_universal()
        else:
            self._add_partitioned()
        self._add_untrained()
        if any(group.get("use_muon") for group in self.groups):
            self._refuse("it has DeepSpeed's layout of Muon's momentum")

    def _refuse(self, why: str) -> None:
        raise _C.UsageError(f"cannot import {self.folder}: {why}, which zerod does not read")

    def _model_file(self, rank: int) -> Path:
        prefix = f"zero_pp_rank_{rank}_" if self._is_sharded else ""
        return self.folder / f"{prefix}mp_rank_00_model_states.pt"

    def _add(self, kind: str, name: str, shape: Sequence[int], slots: dict[str, _Slot]) -> None:
        for key, (sources, start, each) in slots.items():
            is_short = any(source.numel < start + each for source in sources)
            if is_short or each * len(sources) < math.prod(shape):
                raise _C.DamagedCheckpointError(f"{self.folder} lacks a part of {name} ({key})")
        self.tensors[name] = kind, shape, slots

    def _note_updates(self, *holders: dict[str, Any]) -> None:
        for holder in holders:
            if self.updates is None and holder.get("step") is not None:
                self.updates = int(loaded(holder["step"]))

    def _each_rank(self) -> Iterator[list[dict[str, Stored]]]:
        """Its slots, by flat group."""
        first = next(self.folder.glob("*zero_pp_rank_*_optim_states.pt"), None)
        if first is None:
            self._refuse("it has no *_optim_states.pt, so it is incomplete or of stage 0")
        prefix = first.name.partition("zero_pp_rank_")[0] if first else ""
        ranks = 1
        for rank in itertools.count():
            if rank == ranks:
                return
            path = self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            saved = index(path)["optimizer_state_dict"]
            inner = saved["optimizer_state_dict" if self._is_sharded else "base_optimizer_state"]
            if isinstance(inner, list):  # With elastic_checkpoint.
                inner = {"state": dict(enumerate(inner)), "param_groups": []}
            count = saved["partition_count"]
            count = max(count) if isinstance(count, list) else count
            if rank == 0:
                self.optimizer, self.groups, ranks = saved, inner["param_groups"], count
                self._note_updates(*inner["state"].values(), *self.groups)
            elif count != ranks:
                raise _C.DamagedCheckpointError(f"{path} is one of {count} files, not of {ranks}")
            key = "fp32_flat_groups" if self._is_sharded else "single_partition_of_fp32_groups"
            yield [
                _flat_slots(flat, inner["state"].get(i, {})) for i, flat in enumerate(saved[key])
            ]

    def _add_partitioned(self) -> None:
        ranks = list(self._each_rank())
        groups = self.model["param_shapes"]
        if self._is_sharded:  # Each rank has an equal part of each parameter.
            sources = {
                key: [Joined([flat[key] for flat in rank]) for rank in ranks] for key in ranks[0][0]
            }
            start = 0
            for name, shape in itertools.chain.from_iterable(group.items() for group in groups):
                each = -(-math.prod(shape) // len(ranks))
                slots = {key: _Slot(joined, start, each) for key, joined in sources.items()}
                self._add("parameter", name, shape, slots)
                start += each
            return
        gaps = self.optimizer.get("param_alignment_paddings")
        for i, group in enumerate(groups):  # Each rank has an equal part of each group.
            sources = {key: [Joined([rank[i][key] for rank in ranks])] for key in ranks[0][i]}
            start = 0
            for j, (name, shape) in enumerate(group.items()):
                slots = {
                    key: _Slot(joined, start, math.prod(shape)) for key, joined in sources.items()
                }
                self._add("parameter", name, shape, slots)
                start += math.prod(shape) + (gaps[i][j] if gaps else 0)

    def _add_universal(self) -> None:
        saved = index(self.folder / "zero" / "optimizer_state.pt")
        self.optimizer = saved
        self.groups = (saved.get("optimizer_state_dict") or saved).get("param_groups", [])
        self._note_updates(*saved.get("optimizer_state_dict", {}).get("state", {}).values())
        for group in self.model["param_shapes"]:
            for name, shape in group.items():
                folder = self.folder / "zero" / name
                paths = {path.stem: path for path in folder.glob("*.pt")} | {
                    "fp32": folder / "fp32.pt"
                }
                files = {key: index(path) for key, path in paths.items()}
                state = {
                    key: item["param"] if isinstance(item, dict) else item
                    for key, item in files.items()
                }
                self._note_updates(state)
                slots = _flat_slots(state.pop("fp32"), state)
                self._add("parameter", name, shape, {key: _whole(s) for key, s in slots.items()})

    def _add_untrained(self) -> None:
        frozen = self.model.get("frozen_param_shapes") or {}
        if self._is_sharded and frozen:
            count = self.optimizer.get("partition_count", self.model["dp_world_size"])
            ranks = [
                index(self._model_file(rank))["frozen_param_fragments"] for rank in range(count)
            ]
            for name, shape in frozen.items():
                self._add("frozen", name, shape, {_VALUE: _whole(*(rank[name] for rank in ranks))})
        known = self.tensors.keys() | (self.model.get("shared_params") or {}).keys()
        for name, stored in self.model["module"].items():
            is_buffer = name in self.model["buffer_names"]
            if name in known or not isinstance(stored, Stored) or name.endswith("_extra_state"):
                continue
            if is_buffer or not self._is_sharded:  # Otherwise it is a placeholder.
                self._add(
                    "buffer" if is_buffer else "frozen",
                    name,
                    stored.shape,
                    {_VALUE: _whole(stored)},
                )


def _user_state(reader: _Reader) -> bytes:
    model = reader.model
    client = {key: value for key, value in model.items() if key not in _OWN_KEYS.split()}
    extra = {key: value for key, value in model["module"].items() if key.endswith("_extra_state")}
    state = {key: model.get(key, 0) for key in checkpoints.COUNTERS} | {
        "ds_config": model.get("ds_config"),
        "ds_version": model.get("ds_version"),
        "lr_scheduler": model.get("lr_scheduler"),
        "param_groups": [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in reader.groups
        ],
    }
    for holder in client, extra, state:
        for key in [key for key, value in holder.items() if not is_plain(value)]:
            del holder[key]
            process.say(
                f"{key!r} of {reader.folder} is left out: reading it would run its class's code"
            )
    return checkpoints.pack(loaded(state | {"client_state": client, "extra_state": extra}))


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        if isinstance(error, _C.UsageError):
            raise
        raise _C.DamagedCheckpointError(
            f"{folder} is not as DeepSpeed writes it: {error!r}"
        ) from error


def open_state(folder: Path) -> _C.ForeignState:
    with _as_damage(folder):
        reader = _Reader(folder)
        model, tensors = reader.model, reader.tensors
        steps = model["global_steps"]
        applied = steps - model.get("skipped_steps", 0)
        state = _C.ForeignState(
            str(folder),
            steps,
            applied,
            _user_state(reader),
            lambda name, slot, first_byte, out: tensors[name][2][slot].read(first_byte, out),
        )
        scaler = reader.optimizer.get("loss_scaler")
        if isinstance(scaler, Inert) and "cur_hysteresis" in scaler.state:
            numbers = scaler.state
            clean_steps = numbers["cur_iter"] - numbers["last_overflow_iter"] - 1
            state.set_loss_scale(numbers["cur_scale"], numbers["cur_hysteresis"], clean_steps)
        shared = model.get("shared_params") or {}
        for name, (kind, shape, slots) in tensors.items():
            state.add(
                kind,
                [name, *(alias for alias, source in shared.items() if source == name != alias)],
                shape,
                {key: slot.sources[0].dtype for key, slot in slots.items()},
                applied if reader.updates is None else reader.updates,
            )
        return state
