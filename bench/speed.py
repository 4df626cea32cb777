"""Runs zerod, DeepSpeed and FSDP2 in turn, and prints step time and peak memory as ratios."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workload import Workload, cpu_name, read_lines, run

WARM_UP_STEPS = 2
LOSS_TOLERANCE = 0.02  # bf16 has 8 bits, and the losses are near 10.

# For each of zerod's stages, the peers that shard the same things.
PEERS = {
    2: {"deepspeed-2": "DeepSpeed, stage 2", "fsdp2": "FSDP2, no resharding"},
    3: {"deepspeed-3": "DeepSpeed, stage 3", "fsdp2-reshard": "FSDP2, resharding"},
}


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, Any]]
    peak_rss_bytes: int  # Of the largest worker.

    @property
    def times(self) -> list[float]:
        return [step["seconds"] for step in self.steps[WARM_UP_STEPS:]]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def run_zerod(workload: Workload, stage: int, steps: int) -> Result:
    out = workload.dir / "out"
    run(workload.zerod_command(stage, steps, out))
    summary = json.loads((out / "summary.json").read_text())
    result = Result(read_lines(out / "metrics.jsonl"), max(summary["peak_rss_bytes"]))
    shutil.rmtree(out)
    return result


def run_peer(workload: Workload, peer: str, steps: int) -> Result:
    run(workload.peer_command("peers.py", peer, str(steps)))
    return Result(**json.loads((workload.dir / "peer.json").read_text()))


def print_row(name: str, result: Result, zerod: Result) -> float:
    """Returns the largest difference between the two runs' losses."""
    pairs = zip(result.steps, zerod.steps, strict=True)
    difference: float = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
    print(
        f"| {name} | {result.seconds:.2f} ({min(result.times):.2f} to {max(result.times):.2f})"
        f" | {result.seconds / zerod.seconds:.2f} | {result.peak_rss_bytes / 2**30:.2f}"
        f" | {result.peak_rss_bytes / zerod.peak_rss_bytes:.2f} | {difference:.4f} |",
        flush=True,
    )
    return difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, help="timed steps for each trainer")
    steps = WARM_UP_STEPS + parser.parse_args().steps

    differences = []
    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
        workload = Workload(Path(folder))
        workload.write(steps)
        print(f"GPT-2 124M in bf16, two workers of one thread, on {cpu_name()}\n")
        print("| | step, s | × zerod | peak RSS a worker, GiB | × zerod | loss differs by |")
        print("|---|---|---|---|---|---|")
        for stage, peers in PEERS.items():
            zerod = run_zerod(workload, stage, steps)
            print_row(f"zerod, stage {stage}", zerod, zerod)
            for peer, name in peers.items():
                differences.append(print_row(name, run_peer(workload, peer, steps), zerod))
    print(f"\nThe loss went from {zerod.steps[0]['loss']:.2f} to {zerod.steps[-1]['loss']:.2f}.")
    if not all(difference <= LOSS_TOLERANCE for difference in differences):
        sys.exit(f"The losses differ by more than {LOSS_TOLERANCE}: the ratios mean nothing.")


if __name__ == "__main__":
    main()
