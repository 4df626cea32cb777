"""One rank of PyTorch under torch.compile: compiled_peer.py fsdp2|unsharded DIR, under torchrun.

throughput.py writes DIR, and describes it.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from plain_models import Examples, make_model
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel


def read_tensor(file: Path, dtype: Any) -> Any:
    return torch.from_file(str(file), size=file.stat().st_size // dtype.itemsize, dtype=dtype)


def compiled_model(dir: Path, task: dict[str, Any], device: Any) -> Any:
    model = make_model(task["model"]).to_empty(device=device)
    weights = read_tensor(dir / "weights.bin", torch.bfloat16)
    for name, parameter in model.named_parameters():
        values = weights.narrow(0, task["offsets"][name], parameter.numel())
        parameter.detach().copy_(values.to(device).view_as(parameter))

    # Block by block, and the output layer together with the loss, whose logits then stay in bf16.
    model.loss = torch.compile(model.loss, fullgraph=True)
    for block in model.blocks:
        block.compile()
    return model


def shard(model: Any, stage: int, device: Any) -> Any:
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=stage == 3)
    return fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def peak_bytes(device: Any) -> tuple[int, int]:
    """Allocated, and reserved."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return resident, resident


def main() -> None:
    sharded, dir = sys.argv[1] == "fsdp2", Path(sys.argv[2])
    task = json.loads((dir / "task.json").read_text())
    config, on_gpu = task["config"], task["device"] == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = compiled_model(dir, task, device)
    if sharded:
        model = shard(model, config["zero_optimization"]["stage"], device)
    elif dist.get_world_size() > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **config["optimizer"]["params"])
    rows = read_tensor(dir / "ids.bin", torch.int64).view(task["ids_shape"])[:, :, dist.get_rank()]
    rows, examples = rows.to(device), Examples(task["lengths"], rows.size(2), device)
    laps, losses, norms = [], [], []

    # Within a lap, nothing makes the host wait for the device.
    def train(lap: Any) -> None:
        for ids in lap:
            with torch.autocast(device.type, torch.bfloat16, enabled=not sharded):
                loss = model(ids, examples)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config["gradient_clipping"])
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            norms.append(norm)
        if on_gpu:
            torch.cuda.synchronize()

    for lap in rows:
        start = time.perf_counter()
        train(lap)
        laps.append(time.perf_counter() - start)
        if on_gpu and len(laps) == 1:
            # What compiling took does not count.
            torch.cuda.reset_peak_memory_stats()

    sums = torch.stack(losses)
    dist.all_reduce(sums)
    allocated, reserved = peak_bytes(device)
    result = {
        "laps": laps,
        "losses": (sums / dist.get_world_size()).tolist(),
        "first_norm": (norms[0].full_tensor() if sharded else norms[0]).item(),
        "allocated_bytes": allocated,
        "reserved_bytes": reserved,
    }
    (dir / f"rank-{dist.get_rank()}.json").write_text(json.dumps(result))
    if task["profile"]:
        with torch.profiler.profile() as profile:
            train(rows[-1])
        profile.export_chrome_trace(str(dir / f"trace-{dist.get_rank()}.json"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
