"""Runs one script, with a transformers model, on DeepSpeed and under `zerod run`."""

import argparse
import importlib.metadata
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from speed import LOSS_TOLERANCE
from trainers import WARM_UP_STEPS, Result, run_script
from workload import MODELS, WORKERS, Workload, cpu_name

SMALL_BUCKETS: dict[str, object] = {"reduce_bucket_size": 5e6, "allgather_bucket_size": 5e6}
# What is tried for DeepSpeed at each stage, on top of peers.py's buckets of 5e7.
SETTINGS: dict[int, dict[str, dict[str, object]]] = {
    2: {
        "buckets of 5e7": {},
        "buckets of 5e6": SMALL_BUCKETS,
        "no contiguous gradients": {"contiguous_gradients": False, "reduce_scatter": False},
    },
    3: {
        "buckets of 5e7": {},
        "buckets of 5e6": SMALL_BUCKETS
        | {"stage3_prefetch_bucket_size": 5e6, "sub_group_size": 1e7},
        "releasing each layer": {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 1e7},
    },
}


def command(workload: Workload, stage: int, steps: int, settings: object = None) -> list[str]:
    """With no `settings`, it is zerod's."""
    arguments = [f"deepspeed-{stage}", str(steps)]
    if settings is not None:
        return workload.peer_command("peers.py", *arguments, json.dumps(settings))
    flags = [f"--workers={WORKERS}", "--device=cpu", f"--out={workload.dir / 'out'}"]
    script = str(Path(__file__).with_name("peers.py"))
    return [os.environ["ZEROD"], "run", *flags, script, str(workload.dir), *arguments]


def compare(workload: Workload, stage: int, steps: int, laps: int) -> None:
    commands = {"zerod": command(workload, stage, steps)} | {
        f"DeepSpeed, {name}": command(workload, stage, steps, settings)
        for name, settings in SETTINGS[stage].items()
    }
    results: dict[str, list[Result]] = {name: [] for name in commands}
    for _ in range(laps):
        for name, words in commands.items():
            results[name].append(run_script(workload, words))

    seconds, peak = {}, {}
    for name, runs in results.items():
        times = [time for result in runs for time in result.times]
        seconds[name] = statistics.median(times)
        peak[name] = max(result.peak_rss_bytes for result in runs)
        spread = f"{seconds[name]:.2f} ({min(times):.2f} to {max(times):.2f})"
        print(f"| {stage} | {name} | {spread} | {peak[name] / 2**30:.2f} |")
        pairs = zip(runs[0].steps, results["zerod"][0].steps, strict=True)
        if max(abs(a["loss"] - b["loss"]) for a, b in pairs) > LOSS_TOLERANCE[workload.precision]:
            sys.exit(f"The losses of {name} are not zerod's: their ratios mean nothing.")
    own_seconds, own_peak = seconds.pop("zerod"), peak.pop("zerod")
    fastest = min(seconds, key=seconds.__getitem__)
    speed = f"{seconds[fastest] / own_seconds:.2f} times as fast"
    of_fastest, of_least = own_peak / peak[fastest], own_peak / min(peak.values())
    memory = f"{of_fastest:.2f} of the fastest's, {of_least:.2f} of the least"
    print(f"| {stage} | **zerod against the best** | {speed} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each run")
    parser.add_argument("--laps", type=int, default=2, help="runs of each trainer, in turn")
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--stages", nargs="+", type=int, choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--precision", choices=LOSS_TOLERANCE, default="fp32")
    parser.add_argument("--row-tokens", type=int, default=Workload.row_tokens)
    arguments = parser.parse_args()
    steps = WARM_UP_STEPS + arguments.steps

    version = importlib.metadata.version("deepspeed")
    print(f"DeepSpeed {version}, two ranks of one thread, on {cpu_name()}\n")
    print("| stage | | step, s | peak RSS, GiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
        workload = Workload(
            Path(folder), arguments.model, arguments.precision, arguments.row_tokens
        )
        workload.write(steps)
        for stage in arguments.stages:
            compare(workload, stage, steps, arguments.laps)


if __name__ == "__main__":
    main()
