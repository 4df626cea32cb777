"""One rank of a job that trains a module of transformers. A worker starts it.

The loop, the data and the checkpoints are those of every job: see binding/transformers_rank.cc.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from zerod import _C, process
from zerod.sharding import Sharding

_NO_TARGET = -100
Row = tuple[list[int], list[int], list[int]]  # Its ids, its labels, and where its examples start.


def _make_inputs(rows: list[Row]) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the model's arguments, and the token that each position is to predict."""
    # Some layers take a lone token for a step of generation.
    shape = max(len(rows), 1), max([2, *(len(ids) for ids, _, _ in rows)])
    ids, positions = torch.zeros(2, *shape, dtype=torch.long)
    mask, targets = torch.ones_like(ids), torch.full(shape, _NO_TARGET)
    for i, (tokens, labels, starts) in enumerate(rows):
        length = len(tokens)
        ids[i, :length] = torch.tensor(tokens)
        targets[i, : length - 1] = torch.tensor(labels[1:])
        mask[i, length:] = 0
        for begin, end in zip([*starts, length], [*starts[1:], length, shape[1]], strict=True):
            positions[i, begin:end] = torch.arange(end - begin)
    # transformers finds packed examples by their positions, if there is no mask.
    is_packed = any(len(starts) > 1 for _, _, starts in rows)
    layout = {"position_ids": positions} if is_packed else {"attention_mask": mask}
    return {"input_ids": ids, **layout}, targets


def _sum_loss(model: Any, rows: list[Row], device: torch.device) -> Tensor:
    inputs, targets = _make_inputs(rows)
    output = model(**{name: value.to(device) for name, value in inputs.items()}, use_cache=False)
    logits = output.logits[:, -targets.shape[1] :]  # A prompt adapter puts positions in front.
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten().to(device), reduction="sum"
    )
    # A mixture of experts has it if its config says output_router_logits.
    if isinstance(balance := getattr(output, "aux_loss", None), Tensor):
        weight = model.config.get_text_config().router_aux_loss_coef
        loss = loss + weight * balance * int(targets.ne(_NO_TARGET).sum())
    return loss


def _let_peft_adapt_experts() -> None:
    """It parametrizes their weights anew in each forward. PyTorch then sets each weight to itself,
    which the engine would take for a write."""
    set_to = parametrize._maybe_set
    parametrize._maybe_set = lambda dest, src: None if dest is src else set_to(dest, src)


def _start(
    recipe: str,
    with_values: bool,
    recomputes: bool,
    world: _C.World,
    config: str,
    coordinator: _C.Coordinator | None,
) -> object:
    fields = json.loads(recipe)
    if "ZEROD_CONFINED" in os.environ:
        scratch = Path(fields["files"]).with_name("tmp")  # In the job's state/.
        scratch.mkdir(exist_ok=True)
        os.environ["TMPDIR"] = os.environ["HF_MODULES_CACHE"] = tempfile.tempdir = str(scratch)
    from zerod.hf.model import Recipe  # transformers reads those as it is imported.

    process.use_world(world)
    _let_peft_adapt_experts()
    model = Recipe(**fields).build(with_values).train()
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def prepare(blueprint: _C.Blueprint) -> None:
        if coordinator:
            blueprint.use_coordinator(coordinator)
            blueprint.add_group(
                [p for p in model.parameters() if p.requires_grad and p.dim() < 2], 1, 0
            )

    engine = Sharding(model, world, config, None, prepare).engine
    return engine, model.train, lambda rows: _sum_loss(model, rows, world.device)


def main() -> None:
    process.confine()
    status = _C.run_transformers_rank(_start)
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
