"""What zerod needs to know of a model in order to plan a job, from its config alone."""

import contextlib
import dataclasses
import traceback
from typing import Any

import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_TARGETS
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from zerod import _C
from zerod.hf import model as models
from zerod.units import ROOT, Units

_NO_LIMIT = 1 << 20  # Positions, of a model that names no limit.
# PEFT refuses to adapt their out_proj, which their kernels do not call.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_EXAMPLE = 16  # Tokens in each of the two examples that are tried.


class _Stop(Exception):
    """Ends a forward pass early."""


class _Probe:
    """Runs the first blocks of a model on made-up weights, which share one matrix's memory."""

    def __init__(self, model: Any, blocks: list[nn.Module]) -> None:
        self.model = model.eval()
        torch.manual_seed(0)
        largest = max(p.shape[-2:].numel() for block in blocks for p in block.parameters())
        size = largest + max(sum(p.shape) for p in model.parameters()) + 4096
        self.pools = [
            torch.empty(size).uniform_(-0.1, 0.1),
            torch.empty(min(size, 1 << 22)).uniform_(0.9, 1.1),
        ]
        weights = {}
        for i, p in enumerate(model.parameters()):
            # A product would copy a matrix whose rows overlap, so only larger tables have those.
            strides = [1] * p.dim()
            if p.dim() > 1 and p.shape[-2:].numel() <= largest:
                strides[-2] = p.shape[-1]
            weights[p] = self.pools[p.dim() < 2].as_strided(p.shape, strides, i % 4096)
        models.replace_parameters(model, weights)
        # Some blocks differ only in a setting, such as a window.
        types = getattr(model.config.get_text_config(), "layer_types", None) or []
        kinds = [
            (types[i : i + 1], [type(part) for part in block.modules()])
            for i, block in enumerate(blocks)
        ]
        self.depth = 1 + max(kinds.index(kind) for kind in kinds)
        blocks[self.depth - 1].register_forward_hook(self._stop)
        model.get_input_embeddings().register_forward_hook(self._watch)

    def _watch(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        self.input = output.detach().requires_grad_()
        return self.input.clone()

    def _stop(self, module: nn.Module, args: object, output: Any) -> None:
        self.output = output if isinstance(output, Tensor) else output[0]
        raise _Stop

    def run(self, ids: Tensor, **inputs: Any) -> Tensor:
        with contextlib.suppress(_Stop):
            self.model(input_ids=ids[None], use_cache=False, **inputs)
        return self.output.reshape(len(ids), -1)

    def reaches(self, outputs: Tensor) -> Tensor:
        """For each token of the last run, whether `outputs` depend on it."""
        (gradient,) = torch.autograd.grad(outputs, self.input, torch.randn_like(outputs))
        return gradient.flatten(0, 1).ne(0).any(-1)


@dataclasses.dataclass
class _Habits:
    kept_elements: int
    is_causal: bool = True
    keeps_examples_apart: bool = False


def _try_out(model: Any, blocks: list[nn.Module], vocab: int, habits: _Habits) -> None:
    probe = _Probe(model, blocks)
    ids = torch.randint(vocab // 4, vocab // 2 + 1, (2 * _EXAMPLE,))
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes() // 4
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        outputs = probe.run(ids)
    for pool in probe.pools:
        kept.pop(pool.data_ptr(), None)
    habits.kept_elements = sum(kept.values()) // len(ids) // probe.depth
    habits.is_causal = not probe.reaches(outputs[:_EXAMPLE])[_EXAMPLE:].any()

    positions = torch.arange(_EXAMPLE)[None]
    alone = probe.run(ids[_EXAMPLE:], position_ids=positions)
    second = probe.run(ids, position_ids=positions.repeat(1, 2))[_EXAMPLE:]
    habits.keeps_examples_apart = not probe.reaches(second)[:_EXAMPLE].any() and bool(
        (second - alone).norm() < 1e-3 * alone.norm()
    )


def describe(trust: bool, folder: str) -> dict[str, Any]:
    """The fields of a ModelOutline, and a ModelSpec's sizes."""
    model = models.without_weights(trust, models.read_config(trust, folder), torch.float32)
    config = model.config.get_text_config()
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    vocab, hidden = embedding.weight.shape[0], getattr(config, "hidden_size", None)

    # Blocks are numbered first, and then the large layers that are units too.
    units = Units(model, None)
    heads = sorted(
        (module for module in units.heads if module is not model),
        key=lambda module: not names[module].rpartition(".")[2].isdigit(),
    )
    numbers = {ROOT: ROOT} | {units.heads[module]: i + 1 for i, module in enumerate(heads)}
    blocks = [module for module in heads if names[module].rpartition(".")[2].isdigit()]
    linears = [
        [name, *module.weight.shape[:: 1 if isinstance(module, Conv1D) else -1]]
        + [numbers[min(units.of_module[module])]]
        for module, name in names.items()
        if isinstance(module, (nn.Linear, Conv1D)) and module is not head
        if not (name.endswith(".out_proj") and config.model_type in _MAMBAS)
    ]
    ends = {name.rpartition(".")[2] for name, *_ in linears}
    targets = [end for end in PEFT_TARGETS.get(model.config.model_type, ()) if end in ends]
    eos = getattr(config, "eos_token_id", None)
    positions = getattr(config, "max_position_embeddings", None) or 0
    outline = {
        "architecture": type(model).__name__,
        "vocab": vocab,
        "max_positions": positions if positions > 0 else _NO_LIMIT,
        "hidden": hidden or embedding.weight.shape[1],
        "units": max(len(blocks), 1),
        "tied_head": head is not None and head.weight is embedding.weight,
        "eos_token": next(iter(eos), None) if isinstance(eos, list) else eos,
        "embedding": names[embedding],
        "head": names.get(head, ""),
        "lora_targets": targets or ["all-linear"],
        "linears": linears,
        "parameters": [
            [name, list(p.shape), numbers[min(units.of_parameter[p])]]
            for name, p in model.named_parameters()
        ],
    }

    habits = _Habits(kept_elements=30 * outline["hidden"])
    try:
        # Other kernels would copy all of the experts.
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")
        decoder = set(model.get_decoder().modules())
        _try_out(model, [b for b in blocks if b in decoder] or blocks, vocab, habits)
    except Exception:  # Its examples are then not packed, and the job says so.
        traceback.print_exc()
    if not habits.is_causal:
        raise _C.UsageError("it is no causal language model: its tokens see later ones")
    return outline | dataclasses.asdict(habits)
