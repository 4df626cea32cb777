"""One rank that times other fused Adams, and the memory, on its shard: adam.py DIR PARAMETERS."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from workload import OPTIMIZER, WORKERS

# The gradient is read; the weight and two moments are read and written.
ADAM_BYTES = 4 + 3 * 8


def seconds(function: Callable[[], object]) -> float:
    tries = []
    for _ in range(7):
        dist.barrier()
        start = time.perf_counter()
        function()
        tries.append(time.perf_counter() - start)
    return statistics.median(tries)


def main() -> None:
    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.randn(int(sys.argv[2]) // WORKERS))
    gradient = weight.grad = torch.randn_like(weight)
    plain = weight.detach()
    seconds_a_byte = min(
        seconds(lambda: plain.add_(gradient)) / 12, seconds(lambda: plain.neg_()) / 8
    )
    times = {
        "its bytes at the memory's speed": seconds_a_byte * ADAM_BYTES,
        "DeepSpeed's CPU Adam": seconds(DeepSpeedCPUAdam([weight], **OPTIMIZER).step),
        "PyTorch's fused AdamW": seconds(torch.optim.AdamW([weight], fused=True, **OPTIMIZER).step),
    }
    if dist.get_rank() == 0:
        (Path(sys.argv[1]) / "peer.json").write_text(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
