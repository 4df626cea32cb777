"""One rank that times a step's matrix products alone: floor.py DIR, under torchrun."""

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from workload import MICRO_BATCH, Workload


@functools.cache
def layer_seconds(rows: int, inputs: int, outputs: int, dtype: Any) -> float:
    """A linear layer's three products, at their best of three tries."""
    x, gradient = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
    weight = torch.randn(outputs, inputs).to(dtype)
    total = 0.0
    for left, right in ((x, weight.t()), (gradient, weight), (gradient.t(), x)):
        out, tries = torch.zeros(len(left), right.size(1), dtype=dtype), []
        for _ in range(3):
            start = time.perf_counter()
            torch.mm(left, right, out=out)
            tries.append(time.perf_counter() - start)
        total += min(tries)
    return total


def main() -> None:
    workload = Workload.load(Path(sys.argv[1]))
    config = transformers.AutoConfig.from_pretrained(workload.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = []
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            shapes.append((module.in_features, module.out_features))
        elif isinstance(module, transformers.Conv1D):
            shapes.append(tuple(module.weight.shape))
    # On a CPU with no bf16 instructions, the fastest way to a bf16 product is fp32.
    dtypes = [torch.float32] + [torch.bfloat16] * (workload.precision == "bf16")
    dtype = min(dtypes, key=lambda dtype: layer_seconds(128, 512, 512, dtype))

    dist.init_process_group("gloo")
    dist.barrier()
    rows = MICRO_BATCH * workload.row_tokens
    seconds = torch.tensor(sum(layer_seconds(rows, *shape, dtype) for shape in shapes))
    dist.all_reduce(seconds, dist.ReduceOp.MIN)
    if dist.get_rank() == 0:
        (workload.dir / "peer.json").write_text(json.dumps(seconds.item()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
