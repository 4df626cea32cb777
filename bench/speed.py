"""Runs zerod, DeepSpeed, FSDP2 and DDP in turn, and prints time and memory as ratios."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from trainers import WARM_UP_STEPS, Result, measure_adams, measure_floor, run_peer, run_zerod
from workload import MODELS, Workload, cpu_name

LOSS_TOLERANCE = {"bf16": 0.02, "fp32": 0.002}  # bf16 has 8 bits, and the losses are near 10.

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


def print_row(name: str, result: Result, floor: float, zerod: Result) -> float:
    """Returns the largest difference between the two runs' losses."""
    pairs = zip(result.steps, zerod.steps, strict=True)
    difference: float = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    print(
        f"| {name} | {result.seconds:.2f} ({min(result.times):.2f} to {max(result.times):.2f})"
        f" | {result.seconds - floor:.2f} | {result.peak_rss_bytes / 2**30:.2f}"
        f" | {result.first_step_seconds:.1f} | {difference:.4f} |",
        flush=True,
    )
    return difference


def print_ratios(
    stage: int, zerod: Result, reproducible: Result, peers: list[Result], floor: float
) -> None:
    fastest = min(peers, key=lambda peer: peer.seconds)
    overhead = [(time - floor) / (fastest.seconds - floor) for time in zerod.times]
    print(
        f"| {stage} | {zerod.seconds / fastest.seconds:.2f}"
        f" | {(zerod.seconds - floor) / (fastest.seconds - floor):.2f}"
        f" ({min(overhead):.2f} to {max(overhead):.2f})"
        f" | {zerod.peak_rss_bytes / min(peer.peak_rss_bytes for peer in peers):.2f}"
        f" | {zerod.first_step_seconds / min(peer.first_step_seconds for peer in peers):.2f}"
        f" | {reproducible.seconds / zerod.seconds - 1:+.1%}"
        f" | {zerod.traced_seconds('cat', 'coordinator') / zerod.seconds:.2%} |"
    )


def compare(workload: Workload, peers: list[str], steps: int) -> bool:
    """Returns whether the losses agree."""
    floor = measure_floor(workload)
    print(f"\n{workload.name} in {workload.precision}. The floor is {floor:.2f} s.\n")
    print("| | step, s | overhead, s | peak RSS, GiB | to the first step, s | loss differs by |")
    print("|---|---|---|---|---|---|")
    zerod: dict[int, Result] = {}
    reproducible: dict[int, Result] = {}
    others, differences = {}, []
    for stage, flags in itertools.product((2, 3), ([], ["--reproducible"])):
        result = run_zerod(workload, stage, steps, *flags)
        (reproducible if flags else zerod)[stage] = result
        name = " ".join([f"zerod, stage {stage}", *flags])
        differences.append(print_row(name, result, floor, zerod[2]))
    for peer in peers:
        others[peer] = run_peer(workload, peer, steps)
        differences.append(print_row(PEERS[peer][0], others[peer], floor, zerod[2]))

    print(
        "\n| zerod / best peer, at stage | step | overhead | memory | first step"
        " | cost of --reproducible | coordinator |\n|---|---|---|---|---|---|---|"
    )
    for stage, result in zerod.items():
        if rivals := [others[peer] for peer in peers if stage in PEERS[peer][1]]:
            print_ratios(stage, result, reproducible[stage], rivals, floor)
    # At stage 3 the update has no collective in it.
    update = zerod[3].traced_seconds("name", "update")
    print(f"\nzerod's Adam takes {update:.3f} s.")
    for name, seconds in measure_adams(workload).items():
        print(f"- {name}: {seconds:.3f} s, or {seconds / update:.2f} of that")
    print(f"\nThe loss went from {result.steps[0]['loss']:.2f} to {result.steps[-1]['loss']:.2f}.")
    return all(difference <= LOSS_TOLERANCE[workload.precision] for difference in differences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="timed steps for each trainer")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "llama"])
    parser.add_argument("--precisions", nargs="+", choices=LOSS_TOLERANCE, default=LOSS_TOLERANCE)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", choices=["cpu", "cuda"], help="for cuda, see throughput.py")
    parser.add_argument("--row-tokens", type=int, default=Workload.row_tokens)
    arguments = parser.parse_args()
    steps = WARM_UP_STEPS + arguments.steps

    print(f"Two workers of one thread, on {cpu_name()}")
    agree = True
    for name, precision in itertools.product(arguments.models, arguments.precisions):
        with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
            workload = Workload(Path(folder), name, precision, arguments.row_tokens)
            workload.write(steps)
            agree &= compare(workload, arguments.peers, steps)
    if not agree:
        sys.exit(f"Losses differ by more than {LOSS_TOLERANCE}: their ratios mean nothing.")


if __name__ == "__main__":
    main()
