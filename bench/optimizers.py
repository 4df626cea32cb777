"""Fine-tunes a model with AdamW and with AdamW8bit, and compares their held-out losses."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from workload import read_lines, run

TOLERANCE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    flags = [f"--{key}={value}" for key, value in vars(arguments).items()]
    flags += ["--seq-len=64", "--batch-size=4", "--lr=1e-4", "--eval-fraction=0.02"]

    losses = []
    for optimizer in "AdamW", "AdamW8bit":
        with tempfile.TemporaryDirectory(prefix="zerod-bench-") as out:
            choice = f"--set=optimizer.type={optimizer}"
            run([os.environ["ZEROD"], "train", f"--out={out}", choice, *flags])
            steps = read_lines(Path(out, "metrics.jsonl"))
            peak = max(json.loads(Path(out, "summary.json").read_text())["peak_rss_bytes"])
        losses.append(steps[-1]["eval_loss"])
        print(
            f"{optimizer}: from {steps[0]['loss']:.2f} to a held-out loss of {losses[-1]:.4f}, "
            f"in {peak / 2**30:.2f} GiB a rank",
            flush=True,
        )
    if abs(losses[1] / losses[0] - 1) > TOLERANCE:
        sys.exit(f"They differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
