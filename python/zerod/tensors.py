"""Finds the tensors in a module's arguments and results."""

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def tensors_in(value: object, seen: set[int] | None = None) -> Iterator[Tensor]:
    """It looks into containers, and into the attributes of any other object."""
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        parts: Any = value.values()
    elif isinstance(value, (list, tuple, set)):
        parts = value
    elif hasattr(value, "__dict__") and not isinstance(value, (type, ModuleType, nn.Module)):
        parts = vars(value).values()
    else:
        return
    seen = set() if seen is None else seen
    if id(value) not in seen:
        seen.add(id(value))
        for part in parts:
            yield from tensors_in(part, seen)


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """It looks into containers only."""
    return tree_map_only(Tensor, function, value)
