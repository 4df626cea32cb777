"""deepspeed.ops: optimizers that only name the fused kernel's settings. An engine runs them."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from zerod import _C


class KernelOptimizer(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Any], kind: _C.UpdateKind, **defaults: Any) -> None:
        if defaults.pop("amsgrad", False):
            raise _C.UsageError(f"{type(self).__name__} has no amsgrad: use torch.optim.AdamW")
        super().__init__(params, defaults)
        self.kind = kind

    def step(self, closure: object = None) -> NoReturn:
        raise _C.UsageError(
            f"zerod's {type(self).__name__} runs only in an engine: give it to initialize(), and "
            "call the engine's step()"
        )


class FusedAdam(KernelOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        kind = _C.UpdateKind.adamw if adam_w_mode else _C.UpdateKind.adam
        super().__init__(
            params,
            kind,
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
        )


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )


class FusedLion(KernelOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, _C.UpdateKind.lion, lr=lr, betas=betas, weight_decay=weight_decay)


class FusedLamb(KernelOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0,
        max_grad_norm: float = 0,
        max_coeff: float = 10,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if eps_inside_sqrt or max_grad_norm or not 0 <= min_coeff <= max_coeff:
            raise _C.UsageError(
                "FusedLamb has no eps_inside_sqrt, clips by the config's gradient_clipping, and "
                "needs 0 <= min_coeff <= max_coeff"
            )
        super().__init__(
            params,
            _C.UpdateKind.lamb,
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            max_coeff=max_coeff,
            min_coeff=min_coeff,
            amsgrad=amsgrad,
        )


class DeepSpeedCPUAdagrad(KernelOptimizer):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(
            model_params, _C.UpdateKind.adagrad, lr=lr, eps=eps, weight_decay=weight_decay
        )


DeepSpeedCPULion = FusedLion
adam = SimpleNamespace(FusedAdam=FusedAdam, DeepSpeedCPUAdam=DeepSpeedCPUAdam)
lamb = SimpleNamespace(FusedLamb=FusedLamb)
lion = SimpleNamespace(FusedLion=FusedLion, DeepSpeedCPULion=DeepSpeedCPULion)
adagrad = SimpleNamespace(DeepSpeedCPUAdagrad=DeepSpeedCPUAdagrad)
