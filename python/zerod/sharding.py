"""A module in the C++ engine, and the hooks by which its calls gather its units."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zerod import _C, parameters
from zerod.config import DTYPES
from zerod.layers import Fp8Linear, forward_in_engine
from zerod.tensors import map_tensors, tensors_in
from zerod.units import ROOT, Selector, Units, takes_hooks
from zerod.zero import outside_construction


class _Hook:
    """A copy of the module, or a pickle, gets one that does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self.function = function

    @torch._disable_dynamo  # A model that is compiled as a whole leaves its graph here.
    def __call__(self, *args: object) -> Any:
        return self.function and self.function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


class _LinearForward(functools.partial[Tensor]):
    """Likewise, a copy gets nn.Linear's own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (nn.Linear.forward, *self.args)


class _WatchedParameters(dict[str, Any]):
    """A module's parameters. One that another unit's forward takes from here is gathered for it."""

    gather: Callable[[Tensor], None]

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if parameter is not None and parameter.numel() == 0:
            self.gather(parameter)
        return parameter

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


@dataclasses.dataclass(slots=True)
class _Frame:
    module: nn.Module
    calls: list[tuple[int, _C.UnitCall]]  # That end with the module's, each with its unit.


def weak_hook(method: Callable[..., None]) -> Callable[..., None]:
    """Calls `method`, and does not keep its owner alive."""
    weak = weakref.WeakMethod(method)

    def hook(*args: object) -> None:
        if alive := weak():
            alive(*args)

    return hook


def _replace(value: Any, tensors: dict[Tensor, Tensor]) -> Any:
    return map_tensors(lambda tensor: tensors.get(tensor, tensor), value)


def state_of(module: nn.Module) -> dict[str, Any]:
    """Its state dict, with the module's own tensors in it."""
    return module.state_dict(keep_vars=True)


def release_engines_of(module: nn.Module) -> None:
    """Collective."""
    for parameter in module.parameters():
        if owner := parameters.owner_of(parameter):
            owner.release()


class Sharding:
    """It lives as long as the module, or until release()."""

    def __init__(
        self,
        module: nn.Module,
        world: _C.World,
        config: str,
        trained: Sequence[Tensor] | None,
        prepare: Callable[[_C.Blueprint], None],
        selectors: Sequence[Selector] | None = None,
        buffer_dtype: torch.dtype | None = None,
    ) -> None:
        """Collective. Parameters that are not in `trained` are frozen, if that is given."""
        self.module, self.world = module, world
        self._frames: list[_Frame] = []
        self._undo = contextlib.ExitStack()
        parsed = _C.Config(config, world.size)
        with outside_construction():
            self._units = Units(module, selectors)
            self._names = self._name_parameters(trained or ())
            self._place_buffers(buffer_dtype, DTYPES[parsed.precision])
            blueprint = self._describe(trained, parsed.quantize)
            prepare(blueprint)
            shapes = [(parameters.record_of(p) or p).shape for p in self._names]
            self._engine: _C.Engine | None = _C.Engine(blueprint, world, config)
            for parameter, shape in zip(self._names, shapes, strict=True):
                record = parameters.enrol(
                    parameter, at_stage_3=parsed.stage == 3 or self._engine.is_sharded(parameter)
                )
                record.shape, record.owner, record.shard = shape, weakref.ref(self), None
            self._add_hooks()

    @property
    def engine(self) -> _C.Engine:
        if self._engine is None:
            raise _C.UsageError("this engine was destroyed, or a later one has taken its module")
        return self._engine

    @property
    def is_released(self) -> bool:
        return self._engine is None

    def has(self, tensor: Tensor) -> bool:
        return tensor in self._names

    def add_forward_hook(self, hook: Callable[..., None]) -> None:
        """To the module, until release()."""
        self._undo.enter_context(self.module.register_forward_hook(_Hook(hook)))

    def compile(self, options: dict[str, Any]) -> None:
        """Compiles what each unit with no other inside it does between its hooks."""
        heads = self._units.heads.keys()
        for head in heads:
            if len(heads & set(head.modules())) > 1:
                continue
            for module in head.modules():
                self._unwatch(module)
                if module is head:
                    continue
                for hooks in module._forward_pre_hooks, module._forward_hooks:
                    for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
                        del hooks[key]
            head.forward = torch.compile(head.forward, **options)

    def buffers(self) -> list[tuple[str, Tensor]]:
        """Those that a checkpoint holds. Forward may have replaced one since the last time."""
        tensors: dict[Tensor, str] = {}
        own = {*self.module.buffers(), *self.module.parameters()}
        for name, value in state_of(self.module).items():
            if isinstance(value, Tensor) and value in own and value not in self._names:
                tensors.setdefault(value, name)
        return [(name, tensor) for tensor, name in tensors.items()]

    def release(self) -> None:
        """Collective. Leaves the module as another engine can take it, with its latest weights."""
        engine = self.engine
        with outside_construction():
            for parameter in self._names:
                record = parameters.enrol(parameter)
                record.owner = None
                if engine.is_sharded(parameter):
                    parameter.data = engine.get_parameter(parameter).to(parameter.dtype)
                    parameters.shard_early(parameter)
                else:
                    parameter.data = parameter.data.clone()
                    parameters.forget(parameter)
        self._undo.close()
        self._engine = None

    def _name_parameters(self, trained: Sequence[Tensor]) -> dict[Tensor, list[str]]:
        names: dict[Tensor, list[str]] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if nn.parameter.is_lazy(parameter) or parameter.is_complex():
                raise _C.UsageError(f"{name} is lazy or complex, and cannot be sharded")
            if parameter.is_floating_point():
                names.setdefault(parameter, []).append(name)
        # The optimizer may have others too, such as the weights of a loss's terms.
        for number, tensor in enumerate(trained):
            names.setdefault(tensor, [f"optimizer.{number}"])
        return names

    def _place_buffers(self, wanted: torch.dtype | None, dtype: torch.dtype) -> None:
        for module in self.module.modules():
            # A norm's statistics must be of its weights' type. Others, such as RoPE's, need theirs.
            own = dtype if isinstance(module, nn.modules.batchnorm._NormBase) else wanted
            own = torch.float32 if isinstance(module, Fp8Linear) else own
            for tensor in (*module.buffers(False), *module.parameters(False)):
                if tensor not in self._names:
                    tensor.data = tensor.data.to(
                        self.world.device, own if tensor.is_floating_point() else None
                    )

    def _linear_weights(self) -> set[Tensor]:
        """Those that zerod.quantize applies to, if they are frozen."""
        head = getattr(self.module, "get_output_embeddings", lambda: None)()
        return {
            parameter
            for module in self.module.modules()
            if module is not head
            and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
            for parameter in module.parameters(False)
        }

    def _describe(self, trained: Sequence[Tensor] | None, quantizes: bool) -> _C.Blueprint:
        blueprint = _C.Blueprint(self._units.names)
        wanted = set(self._names if trained is None else trained)
        linears = self._linear_weights() if quantizes else set()
        for parameter, names in self._names.items():
            if parameter.requires_grad and parameter not in wanted:
                parameter.requires_grad_(False)
                self._undo.callback(parameter.requires_grad_, True)
            record = parameters.record_of(parameter)
            if record and record.gathers:
                raise _C.UsageError(f"{names[0]} is in a GatheredParameters that has not ended")
            units = self._units.of_parameter.get(parameter, {ROOT})
            blueprint.add_parameter(
                names,
                parameter,
                (record or parameter).shape,
                units,
                record.shard if record else None,
                parameter in linears,
            )
        for name, buffer in self.buffers():
            blueprint.add_buffer(name, buffer)
        for module in self.module.modules():
            if isinstance(module, Fp8Linear):
                blueprint.add_fp8_layer(module.product())
        return blueprint

    def _add_hooks(self) -> None:
        sharded = {parameter for parameter in self._names if self.engine.is_sharded(parameter)}
        for module in filter(takes_hooks, self._units.of_module):
            # Any part of a unit may be called from outside it, as an encoder is to generate.
            if module in self._units.heads or not sharded.isdisjoint(module.parameters()):
                self._undo.enter_context(
                    module.register_forward_pre_hook(_Hook(self._enter), prepend=True)
                )
                self._undo.enter_context(
                    module.register_forward_hook(_Hook(self._leave), always_call=True)
                )
            if type(module).forward is nn.Linear.forward and "forward" not in vars(module):
                vars(module)["forward"] = _LinearForward(forward_in_engine, module)
                self._undo.callback(vars(module).pop, "forward", None)
            if not sharded.isdisjoint(module.parameters(False)):
                watched = vars(module)["_parameters"] = _WatchedParameters(module._parameters)
                watched.gather = self._gather_for_caller
                self._undo.callback(self._unwatch, module)

    @staticmethod
    def _unwatch(module: nn.Module) -> None:
        vars(module)["_parameters"] = dict(module._parameters.items())

    def _call(self, units: set[int]) -> list[tuple[int, _C.UnitCall]]:
        """Enters one of `units`, unless one is running."""
        if any(unit in units for frame in self._frames for unit, _ in frame.calls):
            return []
        return [(min(units), self.engine.enter(min(units)))]

    def _enter(self, module: nn.Module, args: object) -> None:
        unit = self._units.heads.get(module)
        calls = (
            self._call(self._units.of_module[module])
            if unit is None
            else [(unit, self.engine.enter(unit))]
        )
        self._frames.append(_Frame(module, calls))

    def _gather_for_caller(self, parameter: Tensor) -> None:
        if self._frames and parameter in self._units.of_parameter:
            self._frames[-1].calls += self._call(self._units.of_parameter[parameter])

    def _leave(self, module: nn.Module, args: object, result: Any) -> Any:
        if not self._frames or self._frames[-1].module is not module:
            return None  # Its own pre-hook has failed.
        for _, call in reversed(self._frames.pop().calls):
            outputs = list(tensors_in(result))
            copies = {
                old: new
                for old, new in zip(outputs, call.end(outputs), strict=True)
                if new is not old
            }
            if copies:
                result = _replace(result, copies)
        return result

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """No hook is called after a KeyboardInterrupt."""
        depth = len(self._frames)
        try:
            yield
        finally:
            while len(self._frames) > depth:
                self._leave(self._frames[-1].module, (), None)
