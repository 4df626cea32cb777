"""Checks zerod on this machine's GPU, and writes one JSON report. It needs no network."""

import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from parts import PARTS
from service import KIT, Skipped

PART_SECONDS = 520
GRACE_SECONDS = 5
OUTPUT_CHARACTERS = 40_000


def link_to_pytorch(parser):
    """Returns its version."""
    needed = (KIT / "torch-version").read_text().strip()
    torch = next(iter(importlib.metadata.distributions(name="torch")), None)
    if torch is None or torch.version not in (needed, f"{needed}+cu130"):
        found = torch.version if torch else "none"
        parser.error(f"this kit needs PyTorch {needed} for CUDA 13; {sys.executable} has {found}")
    (KIT / "site").unlink(missing_ok=True)
    (KIT / "site").symlink_to(torch.locate_file(""))
    return torch.version


def step_process(step, device, log, result):
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    try:
        ending = {"outcome": "passed", "figures": step(device)}
    except Skipped as why:
        ending = {"outcome": "skipped", "detail": str(why)}
    except Exception as error:
        traceback.print_exc()
        ending = {"outcome": "failed", "detail": str(error)}
    result.write(json.dumps(ending))
    result.flush()


def run_step(step, device, seconds):
    """In a process group of its own, so that neither a crash nor a hang reaches the next step."""
    start = time.monotonic()
    with tempfile.TemporaryFile("a+", errors="replace") as log, tempfile.TemporaryFile("a+") as out:
        child = multiprocessing.get_context("fork").Process(
            target=step_process, args=(step, device, log, out)
        )
        child.start()
        try:
            child.join(seconds)
            why = f"it took over {seconds:.0f} s" if child.is_alive() else "its process died"
        finally:
            end_group(child)
        log.seek(0)
        out.seek(0)
        ending = json.loads(out.read() or "null") or {"outcome": "failed", "detail": why}
        output = log.read()[-OUTPUT_CHARACTERS:]
    return ending | {"seconds": round(time.monotonic() - start, 1), "output": output}


def end_group(leader):
    # Only SIGTERM makes torchrun end its ranks, which are in other groups.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        for _ in range(10 * GRACE_SECONDS):
            leader.join(0)
            os.killpg(leader.pid, 0)
            time.sleep(0.1)
        os.killpg(leader.pid, signal.SIGKILL)


def run_part(steps, device):
    deadline = time.monotonic() + PART_SECONDS
    with tempfile.TemporaryDirectory(prefix="zerod-kit-") as work, contextlib.chdir(work):
        os.environ |= {"TMPDIR": work, "TORCHINDUCTOR_CACHE_DIR": f"{work}/inductor"}
        for name, (step, seconds) in steps.items():
            if (left := deadline - time.monotonic()) > 0:
                yield name, run_step(step, device, min(seconds, left))
            else:
                yield name, {"outcome": "failed", "detail": "the part had no time left for it"}


def main():
    parser = argparse.ArgumentParser(prog="python3 zerod-gpu-kit", description=__doc__)
    names = [name for steps in PARTS.values() for name in steps]
    parser.add_argument("--part", nargs="+", type=int, choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these steps")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default="zerod-report.json")
    arguments = parser.parse_args()
    if not any(name in arguments.only for part in arguments.part for name in PARTS[part]):
        parser.error("no step of --only is in that --part")
    file = arguments.report.resolve()
    report = {"device": arguments.device, "torch": link_to_pytorch(parser), "steps": []}
    file.write_text(json.dumps(report))
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    for part in arguments.part:
        steps = {name: step for name, step in PARTS[part].items() if name in arguments.only}
        for name, result in run_part(steps, arguments.device):
            report["steps"].append({"part": part, "name": name} | result)
            file.write_text(json.dumps(report, indent=2))
            line = f"{result['outcome']:8} {name}, {result.get('seconds', 0):.0f} s"
            print(line, result.get("detail", "")[:400], flush=True)
    print(f"The report is {file}")
    sys.exit(any(step["outcome"] == "failed" for step in report["steps"]))


if __name__ == "__main__":
    main()
