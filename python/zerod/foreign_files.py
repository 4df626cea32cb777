"""Reads what torch.save wrote, with no code run and no tensor loaded until it is asked for."""

import bisect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode

from zerod import _C


class Inert:
    """Stands in for an object of any class that PyTorch does not trust. It only keeps the data."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Stored(NamedTuple):
    """Where a tensor's elements lie."""

    path: Path
    position: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # If it is not contiguous.
    dtype: torch.dtype

    def numel(self) -> int:
        return math.prod(self.shape)

    def load(self) -> torch.Tensor:
        span = self.numel()
        if self.strides and span:
            span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        flat = torch.empty(span, dtype=self.dtype, device="cpu")
        if span:
            self._read_file(0, bytes_of(flat))
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def read(self, start: int, out: memoryview) -> None:
        """`start` is in bytes."""
        if self.strides is None:
            return self._read_file(start, out)
        out[:] = bytes_of(self.load().contiguous())[start : start + len(out)]
        return None

    def _read_file(self, start: int, out: memoryview) -> None:
        with self.path.open("rb") as file:
            file.seek(self.position + start)
            if file.readinto(out) != len(out):
                raise _C.DamagedCheckpointError(f"{self.path} is cut short")


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(tensor.view(-1).view(torch.uint8).numpy())


class Joined:
    """Tensors of one type, flat and end to end."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        self._parts, self.dtype = parts, parts[0].dtype
        if other := next((part for part in parts if part.dtype != self.dtype), None):
            raise _C.DamagedCheckpointError(f"{other.path} has {other.dtype} beside {self.dtype}")
        self._starts = [
            0,
            *itertools.accumulate(part.numel() * self.dtype.itemsize for part in parts),
        ]
        self.numel = self._starts[-1] // self.dtype.itemsize

    def read(self, start: int, out: memoryview) -> None:
        while out:
            index = bisect.bisect_right(self._starts, start) - 1
            size = min(len(out), self._starts[index + 1] - start)
            self._parts[index].read(start - self._starts[index], out[:size])
            start, out = start + size, out[size:]


def _map(value: Any, kind: type, function: Any) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        mapped = value.copy()
        for key, item in value.items():
            mapped[key] = _map(item, kind, function)
        return mapped
    if type(value) in (list, tuple, set):
        return type(value)(_map(item, kind, function) for item in value)
    return value


def index(path: Path) -> Any:
    """The file's content, with a Stored for each tensor and an Inert for each foreign object."""

    def locate(tensor: torch.Tensor) -> Stored:
        start = vars(tensor.untyped_storage()).get("_checkpoint_offset", 0)
        position = start + tensor.storage_offset() * tensor.element_size()
        strides = None if tensor.is_contiguous() else tensor.stride()
        return Stored(path, position, tuple(tensor.shape), strides, tensor.dtype)

    if not path.is_file():
        raise _C.DamagedCheckpointError(f"{path} is missing")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        # In a fake mode, PyTorch notes where each storage is, and reads none.
        with torch.serialization.safe_globals([(Inert, name) for name in names]), FakeTensorMode():
            return _map(torch.load(path, "cpu", weights_only=True), torch.Tensor, locate)
    except Exception as error:
        # PyTorch's advice, to trust the file, comes before the cause.
        cause = str(error).split("WeightsUnpickler error:")[-1].strip().split("\n")[0]
        raise _C.DamagedCheckpointError(f"{path} cannot be read safely: {cause}") from None


def loaded(value: Any) -> Any:
    """With its tensors."""
    return _map(value, Stored, Stored.load)


def is_plain(value: Any) -> bool:
    found: list[Inert] = []
    _map(value, Inert, found.append)
    return not found
