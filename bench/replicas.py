"""Times a replica at every step, and a death midway between two checkpoints, beside DeepSpeed."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contest import speed_ratio, take_turns
from recovery import worker_of
from trainers import WARM_UP_STEPS, run_zerod
from workload import Workload, cpu_name, read_lines, run

EVERY_STEP = "--replicate-every=1"
DEATH_AFTER = 25  # Steps since the last checkpoint, of the 50 between two.


def held_bytes(worker: int) -> int:
    """With two ranks, each worker holds both shards."""
    files = [f for f in Path(f"/proc/{worker}/fd").iterdir() if "memfd:" in str(f.readlink())]
    return sum(512 * file.stat().st_blocks for file in files)


def zerod_death(workload: Workload, stage: int, step_seconds: float) -> tuple[float, int]:
    """Returns the time from a worker's death to the end of the first new step, and the replicas'
    memory. With replicas, the steps since the last checkpoint make no difference."""
    out, last = workload.dir / "killed", 4

    def await_step(step: int) -> None:
        while not (out / "metrics.jsonl").exists() or len(read_lines(out / "metrics.jsonl")) < step:
            if train.poll() is not None:
                sys.exit("zerod ended early")
            time.sleep(0.02)

    command = [*workload.zerod_command(stage, last + 2, out), EVERY_STEP]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as train:
        await_step(last)
        time.sleep(step_seconds / 2)
        worker = worker_of(train.pid)
        memory, killed = held_bytes(worker), time.time()
        os.kill(worker, signal.SIGKILL)
        await_step(last + 1)
        return time.time() - killed, memory


def deepspeed_death(workload: Workload, stage: int) -> float:
    run(workload.peer_command("peer_death.py", str(stage), str(DEATH_AFTER), restarts=1))
    return float((workload.dir / "recovery").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=2, choices=(1, 2, 3))
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # A replica's memory is new at each of the first two steps, which the two after them pay for.
    stage, steps = arguments.stage, WARM_UP_STEPS + 1 + arguments.steps

    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
        workload = Workload(Path(folder), precision=arguments.precision)
        workload.write(max(steps, DEATH_AFTER + 2))
        runs = take_turns(
            {
                "off": lambda: run_zerod(workload, stage, steps),
                "on": lambda: run_zerod(workload, stage, steps, EVERY_STEP),
            },
            arguments.rounds,
        )
        off, on = ([statistics.median(r.times[1:]) for r in each] for each in runs.values())
        update = runs["off"][0].traced_seconds("name", "update")
        own, memory = zerod_death(workload, stage, statistics.median(on))
        peer = deepspeed_death(workload, stage)

    print(f"GPT-2 124M in {workload.precision} at stage {stage}, two ranks, on {cpu_name()}\n")
    print(
        f"A step takes {statistics.median(off):.2f} s, and {statistics.median(on):.2f} s with a "
        f"replica: {speed_ratio(off, on)} times as long."
    )
    print(f"The update takes {update:.2f} s. The replicas take {memory / 2**30:.2f} GiB in all.")
    print(
        f"From a death to the end of the first new step: zerod {own:.1f} s, "
        f"DeepSpeed {peer:.1f} s, ratio {own / peer:.3f}."
    )


if __name__ == "__main__":
    main()
