"""deepspeed.zero: building a model that no rank could hold, and reaching its sharded parameters."""

import contextlib
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zerod import _C, comm, parameters
from zerod import config as configs
from zerod.layers import TiledLinear, TiledLinearReturnBias
from zerod.parameters import Stage3Attributes, ZeroParamStatus, record_of
from zerod.tensors import tensors_in

__all__ = [
    "GatheredParameters",
    "Init",
    "TiledLinear",
    "TiledLinearReturnBias",
    "ZeroParamStatus",
    "register_external_parameter",
    "unwrap_model_for_generation",
]

# What can be said of a sharded parameter without its value.
_OF_THE_SHAPE = {"dim", "ndim", "nelement", "numel", "shape", "size"}
_OF_THE_TENSOR = {
    "__hash__",
    "device",
    "dtype",
    "grad",
    "grad_fn",
    "is_complex",
    "is_cpu",
    "is_cuda",
    "is_floating_point",
    "is_leaf",
    "is_meta",
    "layout",
    "requires_grad",
    "requires_grad_",
}


class _Construction(TorchFunctionMode):
    """Shards all new parameters but those last used, and gathers one again when it is used.

    So constructors initialise their own and their children's parameters as they always do.
    """

    KEPT = 4
    current: "_Construction | None" = None

    def __init__(self, dtype: torch.dtype | None, place: str | None) -> None:
        super().__init__()
        self._dtype, self._place = dtype, place
        self._unsharded: dict[Tensor, None] = {}  # The least recently used first.
        self._all: list[Tensor] = []

    def take(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        with torch._C.DisableTorchFunction():
            if parameter is None or record_of(parameter) or nn.parameter.is_lazy(parameter):
                return
            if not parameter.is_floating_point() or parameter.is_meta:
                return
            parameter.data = parameter.data.to(self._dtype)
            parameters.enrol(parameter)
            self._all.append(parameter)
            self._unsharded[parameter] = None
            self.shard(self.KEPT)

    def shard(self, kept: int = 0) -> None:
        while len(self._unsharded) > kept:
            oldest = next(iter(self._unsharded))
            del self._unsharded[oldest]
            parameters.shard_early(oldest, place=self._place)

    def finish(self) -> None:
        self.shard()
        for parameter in self._all:
            if parameter.numel() == 0 and parameters.owner_of(parameter) is None:
                parameter.data = parameter.data.to(comm.world().device)

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__
        for tensor in () if name in _OF_THE_TENSOR else tensors_in((args, kwargs)):
            record = record_of(tensor) if isinstance(tensor, Stage3Attributes) else None
            if record is None or record.owner or record.gathers:
                continue
            if name in _OF_THE_SHAPE and record.shard is not None:
                return func(torch.empty(record.shape, device="meta"), *args[1:], **kwargs or {})
            if record.shard is not None:
                parameters.gather_early(tensor, record)
                record.shard = None
            self._unsharded.pop(tensor, None)
            self._unsharded[tensor] = None
        result = func(*args, **kwargs or {})
        self.shard(self.KEPT)
        return result


@contextlib.contextmanager
def outside_construction() -> Iterator[None]:
    """For code that handles sharded parameters itself, and may be called inside Init."""
    with torch._C.DisableTorchFunction():
        if _Construction.current:
            _Construction.current.shard()
        yield


class Init(contextlib.ContextDecorator):
    """Collective. Parameters that are made in this scope are sharded, with rank 0's values.

    Given a `module`, it shards that at once.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: object = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: configs.Source | None = None,
        config: configs.Source | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        **others: object,
    ) -> None:
        self._enabled = enabled
        self._exits: list[contextlib.ExitStack] = []
        if not enabled:
            return
        comm.world()
        refused = [name for name, value in others.items() if value]
        if data_parallel_group not in (None, comm.get_world_group()):
            refused.append("data_parallel_group")
        if refused:
            raise _C.UsageError(f"zerod's zero.Init has no {refused[0]}: it shards over all ranks")
        values = configs.read(config_dict_or_path or config or {})
        offload = (values.get("zero_optimization") or {}).get("offload_param") or {}
        self._place = "cpu" if (remote_device or offload.get("device")) in ("cpu", "nvme") else None
        self._dtype = dtype or configs.precision_of(values)
        if module is not None:
            with self:
                assert _Construction.current
                for name, parameter in module.named_parameters():
                    _Construction.current.take(module, name, parameter)

    def __enter__(self) -> None:
        exits = contextlib.ExitStack()
        self._exits.append(exits)
        if not self._enabled or _Construction.current:
            return
        construction = _Construction.current = _Construction(self._dtype, self._place)
        exits.push(lambda failure, *_: None if failure else construction.finish())
        exits.callback(setattr, _Construction, "current", None)
        exits.enter_context(
            nn.modules.module.register_module_parameter_registration_hook(construction.take)
        )
        exits.enter_context(construction)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._exits.pop().__exit__(kind, error, trace)


class GatheredParameters:
    """Collective, and so is its end. In this scope `params` are unsharded on every rank.

    At its end, what `modifier_rank` has written to them becomes everyone's. Other writes are lost.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = [params] if params is None or isinstance(params, Tensor) else params
        found = [(parameter, record_of(parameter)) for parameter in given] if enabled else []
        # In one order on every rank, even if they came in a set.
        by_id = {
            record.id: (parameter, record)
            for parameter, record in found
            if parameter is not None and record and (record.at_stage_3 or modifier_rank is not None)
        }
        self._parameters = [by_id[number] for number in sorted(by_id)]
        self._writer = modifier_rank

    def __enter__(self) -> None:
        with outside_construction():
            for parameter, record in self._parameters:
                if record.gathers == 0 and record.owner:
                    parameters.engine_of(parameter).lend(parameter)
                elif record.gathers == 0:
                    parameters.gather_early(parameter, record)
                record.gathers += 1

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        writer = None if kind else self._writer
        lent: dict[_C.Engine, list[Tensor]] = {}
        with outside_construction():
            for parameter, record in self._parameters:
                record.gathers -= 1
                if record.gathers and writer is None:
                    continue
                if record.owner:
                    lent.setdefault(parameters.engine_of(parameter), []).append(parameter)
                elif writer is None:
                    parameter.data = parameter.new_empty(0)
                else:
                    assert record.shard is not None
                    parameters.shard_early(parameter, writer, record.shard.device.type)
            for engine, its_own in lent.items():
                engine.take_back(its_own, writer)
            # A scope around this one goes on, with what was written here.
            for parameter, record in self._parameters if writer is not None else ():
                if record.gathers and record.owner:
                    parameters.engine_of(parameter).lend(parameter)
                elif record.gathers:
                    parameters.gather_early(parameter, record)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Before initialize(): `module` uses `parameter`, and not as an attribute of its owner."""
    vars(module).setdefault("_zerod_external", []).append(parameter)


@contextlib.contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Collective. In this scope a forward is not, so ranks may generate texts of any length."""
    with GatheredParameters(model.parameters()):
        yield model
