"""One rank of DeepSpeed, FSDP2 or DDP on the workload: peers.py DIR PEER STEPS, under torchrun.

A fourth argument is JSON that adds to DeepSpeed's zero_optimization.
"""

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
from workload import BATCH, CLIPPING, MICRO_BATCH, OPTIMIZER, WORKERS, Workload

# Trains on a micro-batch, and returns its loss.
Step = Callable[[Any], Any]


def load_model(workload: Workload) -> Any:
    config = transformers.AutoConfig.from_pretrained(workload.model, use_cache=False)
    if config.model_type == "gpt2":
        # The same function as the default, in one kernel and not eight.
        config.activation_function = "gelu_pytorch_tanh"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        workload.model, config=config, attn_implementation="sdpa"
    )
    return model.train()


def deepspeed_engine(workload: Workload, stage: int) -> Any:
    import deepspeed

    model, config = load_model(workload), workload.deepspeed_config(stage)
    # The default buckets are 500 million elements, several times this model.
    config["zero_optimization"] |= {"reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7}
    config["zero_optimization"] |= json.loads(sys.argv[4]) if len(sys.argv) > 4 else {}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIMIZER)
    if "offload_optimizer" in config["zero_optimization"]:
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), **OPTIMIZER)
        config["aio"] = config["zero_optimization"].pop("aio")
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def deepspeed_step(engine: Any) -> Step:
    def step(ids: Any) -> Any:
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def fsdp_step(workload: Workload, reshard: bool, compiled: bool) -> Step:
    model = load_model(workload)
    body = model.base_model
    blocks = body.h if model.config.model_type == "gpt2" else body.layers
    if compiled:
        # Block by block, and the loss, as torchtitan does it.
        for block in blocks:
            block.compile()
        model.loss_function = torch.compile(model.loss_function)
    mesh = dist.init_device_mesh("cpu", (WORKERS,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if workload.precision == "bf16" else None)
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    return plain_step(model, autocast=False)


def ddp_step(workload: Workload) -> Step:
    model = torch.nn.parallel.DistributedDataParallel(
        load_model(workload), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    return plain_step(model, autocast=workload.precision == "bf16")


def plain_step(model: Any, autocast: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIMIZER)

    def step(ids: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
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
    workload, peer, steps = Workload.load(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo")
    if peer.startswith("deepspeed"):
        step = deepspeed_step(deepspeed_engine(workload, stage=int(peer[-1])))
    elif peer == "ddp":
        step = ddp_step(workload)
    else:
        step = fsdp_step(workload, reshard="reshard" in peer, compiled="compiled" in peer)

    rows = workload.rows()
    lines = []
    for number in range(steps):
        start = time.perf_counter()
        loss = step(micro_batch(rows, number)).detach().float()
        dist.all_reduce(loss)
        seconds = time.perf_counter() - start
        lines.append({"seconds": seconds, "end": time.time(), "loss": loss.item() / WORKERS})

    peak = torch.tensor(peak_rss_bytes())
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        result = {"steps": lines, "peak_rss_bytes": peak.item()}
        (workload.dir / "peer.json").write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
