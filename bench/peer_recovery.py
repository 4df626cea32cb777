"""One rank of DeepSpeed that saves, dies and resumes: peer_recovery.py DIR STAGE SAVES."""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch.distributed as dist
from peers import deepspeed_engine, deepspeed_step, micro_batch
from workload import WORKERS, Workload


def join_group(workload: Workload) -> bool:
    """Returns whether torchrun has restarted the ranks."""
    restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's own store would still hold the addresses of the ranks that died.
    store = dist.FileStore(str(workload.dir / f"store-{restarts}"), WORKERS)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=WORKERS)
    return restarts != "0"


def main() -> None:
    workload, stage, saves = Workload.load(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3])
    checkpoints, report = workload.dir / "deepspeed", workload.dir / "peer.json"
    has_restarted = join_group(workload)
    engine = deepspeed_engine(workload, stage)

    if has_restarted:
        engine.load_checkpoint(checkpoints)
        dist.barrier()
        assert engine.global_steps == saves
        if dist.get_rank() == 0:
            result = json.loads(report.read_text())
            report.write_text(json.dumps(result | {"recovery": time.time() - result["killed"]}))
        dist.destroy_process_group()
        return

    step, rows, seconds = deepspeed_step(engine), workload.rows(), []
    for number in range(saves):
        step(micro_batch(rows, number))
        dist.barrier()
        start = time.perf_counter()
        engine.save_checkpoint(checkpoints)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 1:
        times = {"first save": seconds[0], "save": statistics.median(seconds[1:])}
        report.write_text(json.dumps(times | {"killed": time.time()}))
        os.kill(os.getpid(), signal.SIGKILL)
    step(micro_batch(rows, saves))


if __name__ == "__main__":
    main()
