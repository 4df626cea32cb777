"""Divides a module into units: the parts that are gathered, released and reduced together."""

import fnmatch
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from zerod import _C
from zerod.layers import TiledLinear
from zerod.parameters import record_of

# A module's class, its class's name, or a pattern for its name in the model.
Selector = type | str

ROOT = 0
_LARGE = 1 << 24  # Elements.
_LISTS = (nn.ModuleList, nn.Sequential)
_EXPERTS = re.compile("expert|moe|mixture", re.IGNORECASE)


def selects(selector: Selector, path: str, module: nn.Module) -> bool:
    kind = type(module)
    if isinstance(selector, type):
        return isinstance(module, selector)
    names = kind.__name__, f"{kind.__module__}.{kind.__qualname__}"
    return selector in names or fnmatch.fnmatchcase(path, selector)


def select(model: nn.Module, selectors: Sequence[Selector]) -> list[nn.Module]:
    return [
        module
        for path, module in model.named_modules()
        if any(selects(selector, path, module) for selector in selectors)
    ]


def is_leaf(module: nn.Module) -> bool:
    """Whether the user has said that no unit may lie inside it."""
    return bool(vars(module).get("_z3_leaf"))


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _size(module: nn.Module, recurse: bool = True) -> int:
    return sum((record_of(p) or p).shape.numel() for p in module.parameters(recurse))


def _is_routed(parent: nn.Module, name: str, members: nn.Module) -> bool:
    """Whether ranks may run different `members`, which then cannot be gathered one by one."""
    has_router = isinstance(members, nn.ModuleList) and any(
        re.search("gat(e|ing)|router", other) for other in parent._modules
    )
    words = [name, *(type(member).__name__ for member in members.children())]
    return has_router or any(
        _EXPERTS.search(word) and not re.search("Layer|Block", word) for word in words
    )


def _find(module: nn.Module, most: float) -> Iterator[nn.Module]:
    """The outermost lists' members, and large layers. It looks into a member larger than `most`."""
    if is_leaf(module):
        return
    for name, child in module.named_children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            if not _is_routed(module, name, child):
                yield from _find(child, most)
        elif isinstance(module, _LISTS) and _size(child) > 0:
            yield child
            if _size(child) > most:
                yield from _find(child, most)
        elif _size(child, recurse=False) >= _LARGE or is_leaf(child):
            yield child
        elif not _EXPERTS.search(name):
            yield from _find(child, most)


class Units:
    def __init__(self, model: nn.Module, selectors: Sequence[Selector] | None) -> None:
        chosen = set(
            _find(model, _size(model) / 2) if selectors is None else select(model, selectors)
        )
        for module in model.modules():
            if isinstance(module, TiledLinear):
                chosen.update(tile for row in module.linears for tile in row)
        for selector in selectors or ():
            if not select(model, [selector]):
                raise _C.UsageError(f"units: the model has no module that matches {selector!r}")
        self._chosen = set(filter(takes_hooks, chosen))
        self.names = ["the root unit"]
        self.heads = {model: ROOT}  # The module that each unit is.
        self.of_module: dict[nn.Module, set[int]] = {}
        self.of_parameter: dict[Tensor, set[int]] = {}
        self._visit(model, "", ROOT)

    def _visit(self, module: nn.Module, path: str, unit: int) -> None:
        if module in self._chosen and module not in self.heads:
            self.heads[module] = len(self.names)
            self.names.append(path)
        unit = self.heads.get(module, unit)
        self.of_module.setdefault(module, set()).add(unit)
        for parameter in (*module.parameters(False), *vars(module).get("_zerod_external", ())):
            self.of_parameter.setdefault(parameter, set()).add(unit)
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{path}.{name}" if path else name, unit)
