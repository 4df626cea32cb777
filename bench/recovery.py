"""Times a save's stall and a recovery from a killed worker, in zerod and in DeepSpeed."""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from workload import Workload, cpu_name, read_lines, run

SAVE_EVERY = 6
SAVES = 4
STEPS = SAVE_EVERY * (SAVES + 1) - 1


def events(out: Path, pattern: str) -> list[tuple[float, tuple[str, ...]]]:
    """The time and the groups of each matching line in the ranks' logs."""
    text = "".join(log.read_text() for log in (out / "logs").glob("rank*"))
    matches = re.findall(rf"^(\S+) {pattern}", text, re.MULTILINE)
    return [(datetime.fromisoformat(match[0]).timestamp(), match[1:]) for match in matches]


def worker_of(train: int) -> int:
    tasks = Path(f"/proc/{train}/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    return next(p for p in children if Path(f"/proc/{p}/comm").read_text() == "zerod-worker\n")


def run_zerod(workload: Workload, stage: int) -> dict[str, float]:
    out = workload.dir / f"out-{stage}"
    command = [*workload.zerod_command(stage, STEPS, out), f"--checkpoint-every={SAVE_EVERY}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as train:
        while not any(
            int(step) == SAVE_EVERY * SAVES for _, (step,) in events(out, r"saved (\d+)")
        ):
            if train.poll() is not None:
                sys.exit("zerod ended before its worker was killed")
            time.sleep(0.1)
        steps = [step["seconds"] for step in read_lines(out / "metrics.jsonl")]
        worker = worker_of(train.pid)
        killed = time.time()
        os.kill(worker, signal.SIGKILL)
    if train.returncode != 0 or json.loads((out / "summary.json").read_text())["recoveries"] != 1:
        sys.exit("zerod did not recover once")

    stalls: dict[int, float] = {}
    for when, (step, seconds) in events(out, r"saved (\d+) steps; training stalled for (\S+) s"):
        if when < killed:
            stalls[int(step)] = max(stalls.get(int(step), 0), float(seconds))
    # The steps just before a save, when the last one is long written.
    plain_step = statistics.median(s for i, s in enumerate(steps) if i % SAVE_EVERY >= 4)
    cycles = steps[2 * SAVE_EVERY : SAVE_EVERY * SAVES]
    return {
        "step": plain_step,
        "first stall": stalls.pop(SAVE_EVERY),
        "stall": statistics.median(stalls.values()),
        "cost": (sum(cycles) - len(cycles) * plain_step) / (SAVES - 2),
        "recovery": max(when for when, _ in events(out, r"training from step (\d+)")) - killed,
    }


def run_deepspeed(workload: Workload, stage: int) -> dict[str, float]:
    run(workload.peer_command("peer_recovery.py", str(stage), str(SAVES), restarts=1))
    result: dict[str, float] = json.loads((workload.dir / "peer.json").read_text())
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=2, choices=(1, 2, 3))
    stage = parser.parse_args().stage
    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
        workload = Workload(Path(folder))
        workload.write(STEPS)
        zerod, peer = run_zerod(workload, stage), run_deepspeed(workload, stage)

    print(f"GPT-2 124M in bf16 at stage {stage}, two workers of one thread, on {cpu_name()}\n")
    print("| | zerod, s | DeepSpeed, s | zerod / DeepSpeed |\n|---|---|---|---|")
    for name, ours, theirs in [
        ("the stall for the first save", zerod["first stall"], peer["first save"]),
        ("the stall for a later save", zerod["stall"], peer["save"]),
        ("all the time that a later save adds", zerod["cost"], peer["save"]),
        ("from a worker's death to the next step", zerod["recovery"], peer["recovery"]),
    ]:
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")
    share = zerod["stall"] / zerod["step"]
    print(f"\nA later stall is {share:.2f} of a step ({zerod['step']:.2f} s).")


if __name__ == "__main__":
    main()
