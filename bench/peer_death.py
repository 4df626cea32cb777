"""One rank of DeepSpeed that dies some steps after a checkpoint: peer_death.py DIR STAGE STEPS."""

import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist
from peer_recovery import join_group
from peers import deepspeed_engine, deepspeed_step, micro_batch
from workload import Workload


def main() -> None:
    workload, stage, steps = Workload.load(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3])
    checkpoints, killed = workload.dir / "deepspeed", workload.dir / "killed-at"
    has_restarted = join_group(workload)
    engine = deepspeed_engine(workload, stage)
    step, rows = deepspeed_step(engine), workload.rows()

    if not has_restarted:
        step(micro_batch(rows, 0))
        engine.save_checkpoint(checkpoints)
        # The steps up to the death are lost anyway, so they are not run.
        if dist.get_rank() == 1:
            killed.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    engine.load_checkpoint(checkpoints)
    for number in range(1, steps + 2):
        step(micro_batch(rows, number))
    dist.barrier()
    if dist.get_rank() == 0:
        (workload.dir / "recovery").write_text(str(time.time() - float(killed.read_text())))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
