"""deepspeed.utils: unsharded values of what is sharded, and modules that must stay in one piece."""

import logging
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zerod import _C, comm, units
from zerod import zero_to_fp32 as zero_to_fp32
from zerod.parameters import engine_of, owner_of

logger = logging.getLogger("zerod")
logger.addHandler(logging.StreamHandler())
logger.propagate = False


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    if -1 in (ranks or ()) or (comm.get_rank() if comm.is_initialized() else 0) in (ranks or ()):
        logger.log(level, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        gpu = torch.cuda.max_memory_allocated() / 2**30
        text = f"{message}: a peak of {host:.2f} GiB on the host, and {gpu:.2f} GiB on the GPU"
        log_dist(text, [0], logging.WARNING)


# The "full" functions are collective. They give unsharded fp32 copies, and take rank 0's value. The
# "local" ones are of this rank's flat piece. A getter gives None where there is no such thing.


def _gradients_of(param: Tensor) -> _C.Engine | None:
    if not owner_of(param) or not param.requires_grad or engine_of(param).micro_steps == 0:
        return None
    engine_of(param).complete_gradients()
    return engine_of(param)


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    if not owner_of(param) or not param.requires_grad:
        return None
    engine_of(param).adopt_writes()
    return engine_of(param).get_parameter(param)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    engine_of(param).set_parameter(param, value)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """That of the step so far: unscaled, and not yet clipped."""
    engine = _gradients_of(param)
    return engine.get_gradient(param) if engine else param.grad


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    (_gradients_of(param) or engine_of(param)).set_gradient(param, value)


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    is_trained = owner_of(param) and param.requires_grad
    return engine_of(param).get_optimizer_state(param, optim_state_key) if is_trained else None


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    engine_of(param).set_optimizer_state(param, optim_state_key, value)


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return engine_of(param).get_piece(param, "value") if param.requires_grad else None


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Collective, since other ranks may hold the weights too."""
    engine_of(param).set_piece(param, "value", value)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    engine = _gradients_of(param)
    return engine.get_piece(param, "gradient") if engine else None


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    (_gradients_of(param) or engine_of(param)).set_piece(param, "gradient", value)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return engine_of(param).get_piece(param, optim_state_key) if param.requires_grad else None


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    engine_of(param).set_piece(param, optim_state_key, value)


# A leaf module is gathered as a whole. Mark it before initialize().

z3_leaf_module = units.is_leaf


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)["_z3_leaf"] = flag


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(units.is_leaf, model.modules()))


def _mark(
    model: nn.Module, selectors: Sequence[units.Selector], flag: bool, required: bool
) -> list[nn.Module]:
    found = units.select(model, selectors)
    if required and not found:
        raise ValueError(f"the model has no module that matches {selectors}")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[units.Selector], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[units.Selector], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module,
    module_names: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules, and the names that matched none."""
    missing = [name for name in module_names if not units.select(model, [name])]
    _mark(model, missing, flag, raise_if_not_found and bool(missing))
    return _mark(model, module_names, flag, False), missing


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    patterns = [f"*{suffix}" for suffix in module_name_suffixes]
    found, missing = set_z3_leaf_modules_by_name(model, patterns, flag, raise_if_not_found)
    return found, [pattern[1:] for pattern in missing]


def mark_leaves(model: nn.Module, section: dict[str, list[str]]) -> None:
    """As zero_optimization.leaf_module says."""
    if unknown := section.keys() - {"classes", "names", "name_suffixes"}:
        raise _C.UsageError(f"zero_optimization.leaf_module has no key {min(unknown)}")
    _mark(model, [*section.get("classes", ()), *section.get("names", ())], True, False)
    set_z3_leaf_modules_by_suffix(model, section.get("name_suffixes", ()), True, False)


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._items = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._items)
        except StopIteration:
            self._items = iter(self.loader)
            return next(self._items)
