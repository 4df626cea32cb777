"""Runs one trainer on a workload, and says what it took."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import psutil
from workload import Workload, read_lines, run

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, Any]]
    peak_rss_bytes: int  # Of the largest worker.
    first_step_seconds: float  # From the command's start to that step's end.
    trace: list[dict[str, Any]] = field(default_factory=list)

    @property
    def times(self) -> list[float]:
        return [step["seconds"] for step in self.steps[WARM_UP_STEPS:]]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def traced_seconds(self, key: str, value: str) -> float:
        """The median step's time in such events, for the worker that spent least in them."""
        sums: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for event in self.trace:
            if event["ph"] == "X" and event[key] == value:
                sums[event["args"]["step"]][event["pid"]] += event["dur"] / 1e6
        return statistics.median(
            min(workers.values()) for step, workers in sums.items() if step > WARM_UP_STEPS
        )


def children_bytes() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def watch(command: list[str], threads: int = 1) -> int:
    """Runs it, and returns the peak memory of all its processes."""
    peak = 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, command, threads=threads)
        while wait([running], timeout=0.5).not_done:
            peak = max(peak, children_bytes())
        running.result()
    return peak


def plan_zerod(*flags: str) -> dict[str, Any]:
    command = [os.environ["ZEROD"], "plan", "--json", *flags]
    return dict(json.loads(subprocess.check_output(command)))


def run_zerod(workload: Workload, stage: int, steps: int, *flags: str) -> Result:
    out, trace = workload.dir / "out", workload.dir / "trace.json"
    start = time.time()
    run([*workload.zerod_command(stage, steps, out), f"--trace={trace}", *flags])
    peak = max(json.loads((out / "summary.json").read_text())["peak_rss_bytes"])
    events = json.loads(trace.read_text())["traceEvents"]
    updates = [e for e in events if e["name"] == "update" and e["args"]["step"] == 1]
    first = max(event["ts"] + event["dur"] for event in updates) / 1e6
    result = Result(read_lines(out / "metrics.jsonl"), peak, first - start, events)
    shutil.rmtree(out)
    return result


def run_peer(workload: Workload, peer: str, steps: int) -> Result:
    return run_script(workload, workload.peer_command("peers.py", peer, str(steps)))


def run_script(workload: Workload, command: list[str]) -> Result:
    """`command` runs peers.py."""
    start = time.time()
    run(command)
    report = json.loads((workload.dir / "peer.json").read_text())
    return Result(report["steps"], report["peak_rss_bytes"], report["steps"][0]["end"] - start)


def measure_adams(workload: Workload) -> dict[str, float]:
    """The seconds that others take to update one worker's share of the parameters."""
    parameters = sum(file.stat().st_size for file in workload.model.glob("*.safetensors")) // 4
    run(workload.peer_command("adam.py", str(parameters)))
    return dict(json.loads((workload.dir / "peer.json").read_text()))
