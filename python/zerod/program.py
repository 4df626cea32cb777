"""A rank program in Python, whose loop zerod runs. include/zerod/program.h is the same in C++."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from zerod import _C, process
from zerod.sharding import Sharding
from zerod.tensors import map_tensors
from zerod.units import Selector


@dataclasses.dataclass
class Dataset:
    rows: int
    # Returns the batch of these rows. Its tensors are moved to the rank's device. PyTorch's random
    # numbers in it are a function of the job's seed, the step and the micro-batch.
    read: Callable[[list[int]], Any]
    # Change it when the content changes, and no job will resume on other rows than it began with.
    version: str = ""


class Program:
    """Models and data that jobs choose by name. They get rollback, resizing and the same bits."""

    def __init__(self) -> None:
        self._native = _C.Program()
        self._batch: Any = None

    def add_model(
        self,
        name: str,
        make: Callable[[], nn.Module],
        loss: Callable[[nn.Module, Any], Tensor],
        *,
        groups: Callable[[nn.Module], Iterable[dict[str, Any]]] | None = None,
        units: Sequence[Selector] | None = None,
    ) -> None:
        """`make` is called once PyTorch is seeded. `loss` returns the mean over a batch's rows.

        Each of `groups` has "params", and may have "lr_scale" and "weight_decay".
        """

        def start(world: _C.World, config: str, coordinator: _C.Coordinator) -> object:
            process.use_world(world)
            model = make()
            modes = {module: module.training for module in model.modules()}

            def prepare(blueprint: _C.Blueprint) -> None:
                blueprint.use_coordinator(coordinator)
                for group in groups(model) if groups else ():
                    if unknown := group.keys() - {"params", "lr_scale", "weight_decay"}:
                        raise _C.UsageError(f"a Program's parameter group has no {min(unknown)}")
                    blueprint.add_group(
                        list(group["params"]), group.get("lr_scale", 1), group.get("weight_decay")
                    )

            def train(on: bool) -> None:
                for module, mode in modes.items():
                    module.train(on and mode)

            def run() -> Tensor:
                return loss(model, map_tensors(lambda tensor: tensor.to(world.device), self._batch))

            return Sharding(model, world, config, None, prepare, units).engine, train, run

        self._native.add_model(name, start)

    def add_data(self, name: str, open: Callable[[], Dataset]) -> None:
        """`open` is called once to prepare a job, and once in each of its ranks."""

        def start() -> object:
            data = open()
            return data.rows, lambda rows: setattr(self, "_batch", data.read(rows)), data.version

        self._native.add_data(name, start)

    def run(self) -> NoReturn:
        """Does what the worker started this process for, and exits."""
        if process.coordinator or not os.environ.keys() & {"ZEROD_QUERY", "ZEROD_RANK"}:
            sys.exit(
                "a zerod.Program gets its model, data and config from a job: "
                f"zerod train --rank-program {sys.argv[0]} --model NAME --data NAME --out DIR"
            )
        # Only an unconfined process can list the GPUs, for a worker that is starting.
        if os.environ.get("ZEROD_QUERY") != "/":
            process.confine(sys.path[0])
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        status = self._native.run()
        sys.stdout.flush()
        os._exit(status)
