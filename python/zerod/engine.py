"""The engine, with the methods of DeepSpeed's."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from zerod import _C, checkpoints, comm, optimizers, process
from zerod.config import Config
from zerod.engine_optimizer import EngineOptimizer
from zerod.sharding import Sharding, state_of, weak_hook
from zerod.tensors import map_tensors, tensors_in
from zerod.units import Selector


class Engine(nn.Module):
    """Trains a module with ZeRO. initialize() makes one."""

    # While an engine's backward() runs: what its gradients are multiplied by, and scale_wrt_gas.
    _running: ClassVar[tuple[float, bool] | None] = None
    # What scale() has multiplied the next backward's loss by.
    _scaled: ClassVar[float | None] = None
    # That of the engine whose steps the coordinator decides, and how many it has decided in all.
    _reporting: ClassVar[Sharding | None] = None
    _reports: ClassVar[int] = 0

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        optimizer: Optimizer | None,
        units: Sequence[Selector] | None,
    ) -> None:
        super().__init__()
        self.module, self._config, self.config = module, config, config.values
        world = comm.world()
        self.device, self.local_rank, self.global_rank = world.device, world.local_rank, world.rank
        self.world_size = self.dp_world_size = world.size
        self.data_parallel_group = comm.get_world_group()
        self.mpu = None
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.lr_scheduler: Any = None
        self.training_dataloader: DataLoader[Any] | None = None
        self.collate_fn: Callable[[Any], Any] | None = None
        self._boundary: bool | None = None
        self._earlier_reports = Engine._reports
        self._synchronises = True
        self._has_own_gradients = self._applied = False
        self._grad_norm: float | None = None
        self._loss: Tensor | None = None  # For the report, where a loss's own backward() is called.

        self.basic_optimizer = self.client_optimizer = optimizer
        groups = [list(group["params"]) for group in optimizer.param_groups] if optimizer else []
        self._is_fused = False
        self._sharding = Sharding(
            module,
            world,
            config.json if optimizer else config.without_optimizer(),
            [parameter for group in groups for parameter in group],
            lambda blueprint: self._describe_optimizer(blueprint, groups),
            units,
            config.buffer_dtype,
        )
        self.optimizer: Any = EngineOptimizer(self, optimizer) if optimizer else None
        if optimizer:
            self._sharding.add_forward_hook(weak_hook(self._watch_backward))
        # A unit's backward must run on the thread of its forward, whoever starts it.
        torch.autograd.set_multithreading_enabled(False)

    def _describe_optimizer(self, blueprint: _C.Blueprint, groups: list[list[Tensor]]) -> None:
        if self.basic_optimizer is None:
            return
        optimizers.require_unused(self.basic_optimizer)
        for group in groups:
            blueprint.add_group(group, 1, None)
        if updates := optimizers.fused_updates(self.basic_optimizer):
            self._is_fused = True
            blueprint.use_fused(updates)
        else:
            blueprint.use_python(optimizers.PieceUpdate(self.basic_optimizer))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and "_modules" in vars(self) and name in dir(self.module):
                return getattr(self.module, name)
            raise

    @property
    def _native(self) -> _C.Engine:
        return self._sharding.engine

    def destroy(self) -> None:
        """Collective. Frees the engine's memory. The module keeps its weights, for another one."""
        if not self._sharding.is_released:
            self._sharding.release()

    # A step.

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        config, native = self._config, self._native
        if config.casts_inputs and config.dtype == torch.float16:
            inputs, kwargs = map_tensors(
                lambda t: t.half() if t.is_floating_point() else t, (inputs, kwargs)
            )
        if torch.is_grad_enabled() and isinstance(tokens := kwargs.get("input_ids"), Tensor):
            native.count_tokens(tokens.numel())
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(self._sharding.interruptible())
            if config.autocasts:
                scopes.enter_context(torch.autocast(self.device.type, config.autocast_dtype))
            return self.module(*inputs, **kwargs)

    def _watch_backward(self, module: nn.Module, args: object, result: Any) -> None:
        if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return
        self._loss = None
        on_gradient = weak_hook(self._notice_backward)
        for output in tensors_in(result):
            if output.grad_fn is not None:
                output.register_hook(on_gradient)
                if output.dim() == 0 and self._loss is None:
                    self._loss = output.detach()

    def _divisor(self, scale_wrt_gas: bool) -> int:
        return self._config.parsed.micro_batches if scale_wrt_gas else self.world_size

    def _ends_step(self) -> bool:
        return self._synchronises and self.is_gradient_accumulation_boundary()

    def _notice_backward(self, gradient: Tensor) -> None:
        """Makes a micro-step of a backward that a tensor or another engine has begun."""
        native = self._native
        if native.in_micro_step or not _C.backward_accumulates():
            return
        self._has_own_gradients |= Engine._running is None
        given, scale_wrt_gas = Engine._running or (Engine._scaled or 1, True)
        if given == 1 != native.loss_scale and Engine._running is None:
            process.say("small fp16 gradients are lost, since a loss did not go through scale()")
        divisor = self._divisor(scale_wrt_gas)
        loss = torch.tensor(math.nan) if self._loss is None else self._loss
        native.begin_micro_step(self._ends_step(), native.loss_scale / divisor / given)

        def end() -> None:
            Engine._scaled = None
            native.end_micro_step(loss, divisor)

        _C.call_after_backward(end)

    def _backward_epilogue(self) -> None:
        """DeepSpeed's manual has each engine call this after a shared loss's backward()."""

    def scale(self, loss: Tensor) -> Tensor:
        """For a loss whose own backward() is to be called."""
        self._loss, Engine._scaled = loss.detach(), self._native.loss_scale
        return loss * self._native.loss_scale

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Collective. Returns `loss`, divided by the accumulation steps if its gradients were."""
        divisor = self._divisor(scale_wrt_gas)
        self._has_own_gradients = True
        Engine._running = self._native.loss_scale / divisor, scale_wrt_gas
        try:
            self._native.backward(loss, divisor, self._ends_step(), retain_graph)
        finally:
            Engine._running = None
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Collective. Ends a micro-step and, at the accumulation boundary, updates the weights."""
        if not self._synchronises:
            raise _C.UsageError("step() was called inside no_sync()")
        self._applied = False
        if self.is_gradient_accumulation_boundary() or not self._config.counts_micro_steps:
            self._update()
            if self._applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
        self.micro_steps += 1

    def _choose_reporter(self) -> None:
        """It is the first engine to step, until one steps that was made after its last step."""
        if process.coordinator is None:
            return
        other = Engine._reporting
        if other is None or other.is_released or self._earlier_reports == Engine._reports:
            if other and not other.is_released:
                other.engine.adopt_coordinator(None)
            Engine._reporting = self._sharding
            self._native.adopt_coordinator(process.coordinator)
        Engine._reports += Engine._reporting is self._sharding

    def _update(self) -> None:
        optimizer = self.basic_optimizer
        if optimizer is None:
            raise _C.UsageError("this engine is frozen, since it was given no optimizer")
        self._choose_reporter()
        updates = optimizers.fused_updates(optimizer) if self._is_fused else []
        if updates is None:
            raise _C.UsageError(
                "the optimizer has got a hook or a setting that it did not begin with"
            )
        micro_steps = self._native.micro_steps
        result = self._native.step(updates, float(optimizer.param_groups[0].get("lr", 0)))
        # A scheduler looks at this, to warn of being stepped first.
        vars(optimizer)["_opt_called"] = vars(self.optimizer)["_opt_called"] = True
        self._has_own_gradients = False
        self._applied, self._grad_norm = not result.skipped, result.grad_norm
        self.optimizer.overflow = result.skipped
        self.skipped_steps += result.skipped
        self.global_steps += 1
        rows = micro_steps * self.world_size * self.train_micro_batch_size_per_gpu()
        self.global_samples += self.train_batch_size() if self._config.counts_micro_steps else rows

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in DeepSpeed, from stage 2 on only a step clears what backward() has reduced."""
        if self.zero_optimization_stage() < 2 or not self._has_own_gradients:
            self._native.drop_gradients()
            self._has_own_gradients = False

    def allreduce_gradients(self) -> None:
        """Collective. step() does this itself."""
        self._native.complete_gradients()

    def empty_partition_cache(self) -> None:
        """No unit stays gathered after its use, so there is nothing to free."""

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """At stages 0 and 1, the gradients of a backward in this scope are not yet reduced."""
        before, self._synchronises = self._synchronises, False
        try:
            yield
        finally:
            self._synchronises = before

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        is_due = (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0
        return is_due and self._config.counts_micro_steps

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        if not self._config.counts_micro_steps:
            raise _C.UsageError("without managed_gradient_accumulation, each step() is a boundary")
        self._boundary = is_boundary

    def micro_batch(self) -> int | None:
        """Which of the step's micro-batches this rank runs next, to choose its rows by.

        With zerod.reproducible they need not divide among the ranks. A rank that has none left runs
        any input, which adds nothing.
        """
        return self._native.micro_batch

    def was_step_applied(self) -> bool:
        return self._applied

    def get_global_grad_norm(self) -> float | None:
        return self._grad_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum")) for group in self.optimizer.param_groups]

    def compile(
        self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None
    ) -> None:
        self._sharding.compile({"backend": backend} | (compile_kwargs or {}))

    def deepspeed_io(
        self,
        dataset: Dataset[Any],
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Sampler[Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """A loader of this rank's share of `dataset`."""
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            data_sampler = DistributedSampler(
                dataset, self.world_size, self.global_rank, shuffle=route == "train"
            )
        return DataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=data_sampler,
            num_workers=2 if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self._config.drops_last,
        )

    # The config.

    def train_batch_size(self) -> int:
        return self._config.parsed.rows * self._config.parsed.micro_batches

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._config.parsed.rows

    def gradient_accumulation_steps(self) -> int:
        return -(-self._config.parsed.micro_batches // self.world_size)

    def managed_gradient_accumulation(self) -> bool:
        return self._config.counts_micro_steps

    def gradient_clipping(self) -> float:
        return self._config.parsed.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._config.parsed.stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() >= 1

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._config.gathers_on_save

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    # Saving and loading. All are collective.

    save_checkpoint = checkpoints.save
    load_checkpoint = checkpoints.load

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        """Not collective, so at stage 3 its sharded parameters are empty."""
        return self._state(exclude_frozen_parameters, lambda tensor: tensor.detach())

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Unsharded, in the engine's precision, and on the CPU. Only rank 0 gets it."""
        self._native.adopt_writes()

        def gather(tensor: Tensor) -> Tensor | None:
            value = self._native.get_parameter(tensor) if self._sharding.has(tensor) else tensor
            return (
                value.detach().to("cpu", tensor.dtype, copy=True) if self.global_rank == 0 else None
            )

        state = self._state(exclude_frozen_parameters, gather)
        return state if self.global_rank == 0 else None

    def _state(
        self, exclude_frozen: bool, value_of: Callable[[Tensor], Tensor | None]
    ) -> dict[str, Any]:
        state = state_of(self.module)
        values: dict[Tensor, Tensor | None] = {}  # Tied weights stay so.
        for name, tensor in list(state.items()):
            if exclude_frozen and isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                del state[name]
            elif isinstance(tensor, Tensor):
                state[name] = values[tensor] = (
                    values[tensor] if tensor in values else value_of(tensor)
                )
        return state

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        if state is not None:
            with checkpoints.replacing(Path(save_dir) / save_filename) as path:
                torch.save(state, path)
        self._sharding.world.barrier()
        return True

    save_fp16_model = save_16bit_model
