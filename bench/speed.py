"""Times zerod beside DeepSpeed, FSDP2 and DDP, and compares their memory.

Each trainer runs once. Then zerod and the fastest peer of each stage take turns, and only those
rounds give the ratios, so that a lucky first run has no part in them.
"""

import argparse
import functools
import importlib.metadata
import itertools
import sys
import tempfile
from pathlib import Path

from contest import T_95, speed_ratio, take_turns
from trainers import WARM_UP_STEPS, Result, measure_adams, run_peer, run_zerod
from workload import MODELS, Workload, cpu_name

LOSS_TOLERANCE = {"bf16": 0.02, "fp32": 0.002}  # bf16 has 8 bits, and the losses are near 10.

ZEROD = {2: "zerod, stage 2", 3: "zerod, stage 3"}
# Each peer's title, and the stages of zerod that it is held against.
PEERS = {
    "deepspeed-2": ("DeepSpeed, stage 2", [2]),
    "fsdp2": ("FSDP2, no resharding", [2]),
    "fsdp2-compiled": ("FSDP2, no resharding, compiled", [2]),
    "deepspeed-3": ("DeepSpeed, stage 3", [3]),
    "fsdp2-reshard": ("FSDP2, resharding", [3]),
    "fsdp2-reshard-compiled": ("FSDP2, resharding, compiled", [3]),
    "ddp": ("DDP", [2, 3]),
}


def print_row(name: str, result: Result, zerod: Result, tolerance: float) -> None:
    pairs = zip(result.steps, zerod.steps, strict=True)
    difference: float = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    print(
        f"| {name} | {result.seconds:.2f} | {result.peak_rss_bytes / 2**30:.2f}"
        f" | {result.first_step_seconds:.1f} | {difference:.4f} |",
        flush=True,
    )
    if not difference <= tolerance:
        sys.exit(f"The losses differ by more than {tolerance}, so a ratio would mean nothing.")


def compare(workload: Workload, peers: list[str], steps: int, rounds: int) -> None:
    trainers = {
        name: functools.partial(run_zerod, workload, stage, steps) for stage, name in ZEROD.items()
    } | {PEERS[peer][0]: functools.partial(run_peer, workload, peer, steps) for peer in peers}
    print(f"\n| {workload.name}, {workload.precision} | step, s | peak RSS, GiB", end="")
    print(" | to the first step, s | loss differs by |\n|---|---|---|---|---|")
    first: dict[str, Result] = {}
    for name, trainer in trainers.items():
        first[name] = trainer()
        print_row(name, first[name], first[ZEROD[2]], LOSS_TOLERANCE[workload.precision])

    rivals = {stage: [PEERS[p][0] for p in peers if stage in PEERS[p][1]] for stage in ZEROD}
    fastest = {
        stage: min(names, key=lambda name: first[name].seconds)
        for stage, names in rivals.items()
        if names
    }
    finalists = [name for stage, peer in fastest.items() for name in (ZEROD[stage], peer)]
    results = take_turns({name: trainers[name] for name in finalists}, rounds)
    seconds = {name: [result.seconds for result in runs] for name, runs in results.items()}
    print("\n| stage | fastest peer | zerod's speed against it | memory, of the leanest's", end="")
    print(" | coordinator's share |\n|---|---|---|---|---|")
    for stage, peer in fastest.items():
        own = first[ZEROD[stage]]
        leanest = min(first[name].peak_rss_bytes for name in rivals[stage])
        print(
            f"| {stage} | {peer} | {speed_ratio(seconds[ZEROD[stage]], seconds[peer])}"
            f" | {own.peak_rss_bytes / leanest:.2f}"
            f" | {own.traced_seconds('cat', 'coordinator') / own.seconds:.2%} |"
        )
    for name, times in seconds.items():
        print(f"\n{name}, by round: {', '.join(f'{time:.2f}' for time in times)} s", end="")

    # At stage 3 the update has no collective in it.
    update = first[ZEROD[3]].traced_seconds("name", "update")
    print(f"\n\nzerod's Adam takes {update:.3f} s.")
    for name, time in measure_adams(workload).items():
        print(f"- {name}: {time:.3f} s, or {time / update:.2f} of that", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, choices=T_95, default=4)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "llama"])
    parser.add_argument("--precisions", nargs="+", choices=LOSS_TOLERANCE, default=LOSS_TOLERANCE)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", choices=["cpu", "cuda"], help="for cuda, see throughput.py")
    parser.add_argument("--row-tokens", type=int, default=Workload.row_tokens)
    arguments = parser.parse_args()
    steps = WARM_UP_STEPS + arguments.steps

    version = importlib.metadata.version("deepspeed")
    print(f"DeepSpeed {version}, two ranks of one thread, on {cpu_name()}")
    for name, precision in itertools.product(arguments.models, arguments.precisions):
        with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
            workload = Workload(Path(folder), name, precision, arguments.row_tokens)
            workload.write(steps)
            compare(workload, arguments.peers, steps, arguments.rounds)


if __name__ == "__main__":
    main()
