"""One rank of DeepSpeed or FSDP2 on the workload: peers.py DIR PEER STEPS, under torchrun."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from workload import BATCH, CLIPPING, MICRO_BATCH, OPTIMIZER, WORKERS, Workload, deepspeed_config

# Trains on a micro-batch, and returns its loss.
Step = Callable[[Any], Any]


def load_model(workload: Workload) -> Any:
    model = transformers.GPT2LMHeadModel.from_pretrained(
        workload.model,
        attn_implementation="sdpa",
        use_cache=False,
        # The same function as the default, in one kernel and not eight.
        activation_function="gelu_pytorch_tanh",
    )
    return model.train()


def deepspeed_engine(model: Any, stage: int) -> Any:
    import deepspeed

    config = deepspeed_config(stage)
    # The default buckets are 500 million elements, several times this model.
    config["zero_optimization"] |= {"reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIMIZER)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def deepspeed_step(engine: Any) -> Step:
    def step(ids: Any) -> Any:
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def fsdp_step(model: Any, reshard: bool) -> Step:
    mesh = dist.init_device_mesh("cpu", (WORKERS,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIMIZER)

    def step(ids: Any) -> Any:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def micro_batch(rows: list[list[int]], step: int) -> Any:
    first = step * BATCH + dist.get_rank() * MICRO_BATCH
    return torch.tensor(rows[first : first + MICRO_BATCH])


def peak_rss_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> None:
    workload, peer, steps = Workload(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo")
    model = load_model(workload)
    if peer.startswith("deepspeed"):
        step = deepspeed_step(deepspeed_engine(model, stage=int(peer[-1])))
    else:
        step = fsdp_step(model, reshard=peer == "fsdp2-reshard")

    rows = workload.rows()
    lines = []
    for number in range(steps):
        start = time.perf_counter()
        loss = step(micro_batch(rows, number)).detach().float()
        dist.all_reduce(loss)
        lines.append({"seconds": time.perf_counter() - start, "loss": loss.item() / WORKERS})

    peak = torch.tensor(peak_rss_bytes())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        result = {"steps": lines, "peak_rss_bytes": peak.item()}
        (workload.dir / "peer.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
