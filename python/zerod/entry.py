"""initialize(), which makes an engine from whatever a script gives it."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from zerod import _C, comm, lr_schedules, optimizers, process, utils
from zerod.config import Config, Source
from zerod.engine import Engine
from zerod.engine_optimizer import EngineOptimizer
from zerod.sharding import release_engines_of
from zerod.units import Selector


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="For the script's own use")
    group.add_argument("--deepspeed_config", help="A DeepSpeed config, in JSON")
    return parser


def _choose_optimizer(
    model: nn.Module, config: Config, given: Any, params: Iterable[Any] | None
) -> Optimizer | None:
    if given is not None and (config.parsed.optimizer or config.torch_optimizer):
        process.say("the config's optimizer has no effect, since initialize() was given one")
    if isinstance(given, EngineOptimizer):
        raise _C.UsageError(
            "this optimizer belongs to an engine already: give initialize() a new one"
        )
    if isinstance(given, Optimizer):
        return given
    listed = list(model.parameters() if params is None else params)
    if given is not None:
        made: Optimizer = given(listed)
        return made
    if not any(getattr(item, "requires_grad", True) for item in listed):
        return None
    if config.torch_optimizer:
        return config.torch_optimizer(listed)
    update = config.parsed.optimizer
    return optimizers.from_config(update, listed, model) if update else None


def initialize(
    args: object = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: object = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: Source | None = None,
    mesh_param: object = None,
    config_params: Source | None = None,
    *,
    units: Sequence[Selector] | None = None,
) -> tuple[Engine, EngineOptimizer | None, DataLoader[Any] | None, Any]:
    """Collective. Returns the engine, its optimizer, a loader of `training_data` and a scheduler.

    `optimizer` may be a function of the parameters, and `lr_scheduler` one of the optimizer. With
    no optimizer here or in the config, the engine only runs forward. `units` replaces those that it
    would find: each is a class, a class's name, or a pattern such as "layers.*.mlp".
    """
    if model is None:
        raise _C.UsageError("initialize() needs a model")
    if mpu is not None or mesh_param is not None:
        raise _C.UsageError("zerod has no model parallelism, so it takes no mpu and no mesh_param")
    sources = [
        source
        for source in (config, config_params, getattr(args, "deepspeed_config", None))
        if source is not None
    ]
    if not sources or any(source != sources[0] for source in sources):
        raise _C.UsageError("initialize() needs one config: as `config`, or as --deepspeed_config")
    comm.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    settings = Config(sources[0], comm.world().size)
    release_engines_of(model)
    utils.mark_leaves(model, settings.leaf_modules)

    basic = _choose_optimizer(model, settings, optimizer, model_parameters)
    if lr_scheduler is not None and settings.scheduler:
        process.say("the config's scheduler has no effect, since initialize() was given one")
    elif settings.scheduler and basic:
        lr_scheduler = lr_schedules.from_config(settings.scheduler, basic)
    engine = Engine(model, settings, basic, units)
    engine.lr_scheduler = lr_scheduler(basic) if callable(lr_scheduler) else lr_scheduler
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
