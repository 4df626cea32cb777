"""Times zerod on GPT-2 124M, on rows four times as long, and on a model ten times as large."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from trainers import plan_zerod, run_zerod
from workload import Workload, cpu_name

CASES = [("gpt2", 256), ("gpt2", 1024), ("gpt2-1.2b", 256)]


def measure(workload: Workload, stage: int, steps: int) -> bool:
    """Prints a row, and returns whether the peak was within the plan's estimate."""
    workload.write(steps, weights=False)
    _, _, *flags = workload.zerod_command(stage, steps, workload.dir / "out")
    plan = plan_zerod("--from-scratch", *flags)
    result = run_zerod(workload, stage, steps, "--from-scratch")
    seconds = statistics.median(step["seconds"] for step in result.steps[1:])
    print(
        f"| {plan['parameters'] / 1e6:,.0f}M | {workload.row_tokens} | {seconds:.1f}"
        f" | {result.peak_rss_bytes / 2**30:.2f} | {plan['bytes_per_worker'] / 2**30:.2f} |",
        flush=True,
    )
    return bool(result.peak_rss_bytes <= plan["bytes_per_worker"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one of warm-up")
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="fp32")
    arguments = parser.parse_args()

    print(f"Two workers of one thread, on {cpu_name()}\n")
    print("| parameters | tokens a row | step, s | peak RSS, GiB | plan, GiB |")
    print("|---|---|---|---|---|")
    within = True
    for name, row_tokens in CASES:
        with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
            workload = Workload(Path(folder), name, arguments.precision, row_tokens)
            within &= measure(workload, arguments.stage, 1 + arguments.steps)
    if not within:
        sys.exit("A peak is above the plan's estimate: see job/plan/memory_estimate.cc.")


if __name__ == "__main__":
    main()
