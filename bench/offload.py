"""Compares disk offload with fio on the same disk, and with DeepSpeed's NVMe offload."""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from contest import speed_ratio, take_turns
from trainers import WARM_UP_STEPS, Result, run_script, run_zerod
from workload import WORKERS, Workload, cpu_name

# In fp32, AdamW's update reads the gradient, and reads and writes the weight and two moments.
READ, WRITTEN = 16, 12


def fio_seconds(folder: Path, parameters: int) -> float:
    """For an update's bytes, in that mix of sequential reads and writes, at its best block size."""
    flags = (
        f"--name=update --directory={folder} --size={16 * parameters // WORKERS} "
        f"--numjobs={WORKERS} --overwrite=1 --io_size={(READ + WRITTEN) * parameters // WORKERS} "
        f"--rw=rw --rwmixread={100 * READ // (READ + WRITTEN)} "
        "--direct=1 --ioengine=libaio --iodepth=64 --group_reporting --output-format=json"
    )
    rates = []
    for block in "256K", "1M", "4M":
        output = subprocess.check_output(["fio", *flags.split(), f"--bs={block}"], text=True)
        job = json.loads(output[output.index("{") :])["jobs"][0]
        rates.append(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])
    for file in folder.glob("update.*"):
        file.unlink()
    return float((READ + WRITTEN) * parameters / max(rates))


def update_seconds(result: Result) -> float:
    """From the first rank's start to the last one's end."""
    spans = []
    for step in range(WARM_UP_STEPS + 1, len(result.steps) + 1):
        events = [e for e in result.trace if e["name"] == "update" and e["args"]["step"] == step]
        spans.append(max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events))
    return float(statistics.median(spans) / 1e6)


def run_deepspeed(workload: Workload, folder: Path, steps: int) -> Result:
    disk = {"device": "nvme", "nvme_path": str(folder / "deepspeed")}
    settings = {
        "offload_optimizer": disk
        | {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16},
        "sub_group_size": 1e7,
        "aio": {"block_size": 1 << 20, "queue_depth": 16, "intra_op_parallelism": 2},
    }
    command = workload.peer_command("peers.py", "deepspeed3", str(steps), json.dumps(settings))
    result = run_script(workload, command)
    shutil.rmtree(folder / "deepspeed")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="on the disk to measure (default: TMPDIR)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a run")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    steps = WARM_UP_STEPS + arguments.steps

    with tempfile.TemporaryDirectory(prefix="zerod-bench-", dir=arguments.dir) as name:
        folder = Path(name)
        workload = Workload(folder, precision="fp32", row_tokens=64)
        workload.write(steps)
        parameters = (workload.model / "model.safetensors").stat().st_size // 4
        offload = json.dumps({"device": "nvme", "nvme_path": name})
        flag = f"--set=zero_optimization.offload_optimizer={offload}"
        results = take_turns(
            {
                "fio": lambda: fio_seconds(folder, parameters),
                "zerod": lambda: run_zerod(workload, 3, steps, flag),
                "DeepSpeed": lambda: run_deepspeed(workload, folder, steps),
            },
            arguments.rounds,
        )
    fio, own, peer = results.values()
    if not math.isclose(own[0].steps[-1]["loss"], peer[0].steps[-1]["loss"], rel_tol=1e-3):
        sys.exit("zerod and DeepSpeed end at different losses.")
    updates = [update_seconds(result) for result in own]
    moved = (READ + WRITTEN) * parameters / 1e9
    print(f"GPT-2 124M at stage 3 on two ranks, on {cpu_name()}\n")
    print(
        f"fio moves {moved / statistics.median(fio):.2f} GB/s, and zerod's update "
        f"{moved / statistics.median(updates):.2f}: {speed_ratio(updates, fio)}"
    )
    for trainer, runs in ("zerod", own), ("DeepSpeed", peer):
        seconds = statistics.median(run.seconds for run in runs)
        print(
            f"{trainer}: {seconds:.2f} s a step, in {runs[0].peak_rss_bytes / 2**30:.2f} GiB a rank"
        )
    print("zerod's speed:", speed_ratio([r.seconds for r in own], [r.seconds for r in peer]))


if __name__ == "__main__":
    main()
