"""Compares the memory that `zerod plan` foretells with the peak of a real run, at each stage.

Flags that are not listed here go to both commands: --precision fp32, --recompute, --lora-rank 8.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from trainers import plan_zerod
from workload import BATCH, MICRO_BATCH, WORKERS, Workload, cpu_name, run

TOLERANCE = 0.15
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def measured_bytes(flags: list[str], out: Path) -> int:
    run([os.environ["ZEROD"], "train", f"--out={out}", "--replicate-every=off", *flags])
    peak: int = max(json.loads((out / "summary.json").read_text())["peak_rss_bytes"])
    shutil.rmtree(out)
    return peak


def seconds_to_plan_70b(folder: Path) -> float:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    start = time.perf_counter()
    plan_zerod(f"--model={folder}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--workers", type=int, default=WORKERS)
    parser.add_argument("--batch-size", type=int, default=BATCH)
    parser.add_argument("--micro-batch-size", type=int, default=MICRO_BATCH)
    parser.add_argument("--model", help="with --data, in place of GPT-2 124M and random rows")
    parser.add_argument("--data")
    options, more = parser.parse_known_args()
    if bool(options.model) != bool(options.data):
        parser.error("give both --model and --data, or neither")

    ratios = []
    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as name:
        folder = Path(name)
        if not options.model:
            workload = Workload(folder)
            workload.write(options.steps)
            options.model, options.data = workload.model, workload.data
        settings = vars(options)
        stages = settings.pop("stages")
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()] + more
        print(
            f"On {cpu_name()}\n\n| stage | plan, GiB | peak, GiB | plan / peak |\n|---|---|---|---|"
        )
        for stage in stages:
            job = [*flags, f"--stage={stage}"]
            plan = plan_zerod(*job)["bytes_per_worker"]
            peak = measured_bytes(job, folder / "out")
            ratios.append(plan / peak)
            print(
                f"| {stage} | {plan / 2**30:.2f} | {peak / 2**30:.2f} | {plan / peak:.2f} |",
                flush=True,
            )
        print(
            f"\nA plan for 70 billion parameters took {seconds_to_plan_70b(folder / '70b'):.3f} s."
        )
    if any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit(f"The plan is off by more than {TOLERANCE:.0%}: see job/plan/memory_estimate.cc.")


if __name__ == "__main__":
    main()
