"""A LoRA fine-tune on ragged chats, from the command to the adapter, beside TRL.

TRL is tried in several set-ups. Then zerod and the fastest of them take turns.
"""

import argparse
import functools
import importlib.metadata
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from contest import T_95, speed_ratio, take_turns
from trainers import watch
from workload import cpu_name, read_lines, torchrun

LORA_RANK = 16
LEARNING_RATE = 2e-4
ROW_TOKENS = 512
LOSS_TOLERANCE = 0.1  # Of the epoch's mean, relatively: the batches and the first adapters differ.

# Processes, and what is added to SFTConfig. Each has about 2,048 tokens in a step.
SETUPS: dict[str, tuple[int, dict[str, object]]] = {
    "packed, one process": (
        1,
        {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    ),
    "packed, two processes": (
        2,
        {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
    ),
    "one chat at a time, two processes": (
        2,
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
    ),
}


@dataclass(frozen=True)
class Outcome:
    seconds: float  # From the command to the adapter's file.
    training_seconds: float
    peak_bytes: int  # Of all its processes together, with shared pages counted once.
    loss: float


def write_chats(file: Path, count: int) -> None:
    generator = random.Random(0)
    words = [
        "the",
        "a",
        "red",
        "small",
        "river",
        "stone",
        "bird",
        "walks",
        "over",
        "finds",
        "under",
        "quiet",
        "old",
        "garden",
        "sees",
    ]

    def turn(role: str, typical: int) -> list[dict[str, str]]:
        length = min(1 + int(generator.lognormvariate(0, 0.7) * typical), 3 * typical)
        return [{"role": role, "content": " ".join(generator.choices(words, k=length))}]

    chats = (
        {"prompt": turn("user", 50), "completion": turn("assistant", 100)} for _ in range(count)
    )
    file.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def until_adapter(command: list[str], out: Path, threads: int) -> tuple[float, int]:
    """Returns the seconds until there is an adapter, and the peak memory."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    start = time.time()
    peak = watch(command, threads)
    return (out / "adapter/adapter_model.safetensors").stat().st_mtime - start, peak


def run_zerod(model: str, data: Path) -> Outcome:
    out = data.with_name("out")
    flags = f"""--lora-rank={LORA_RANK} --lora-targets=all-linear --lr={LEARNING_RATE}
        --set=scheduler=null --seq-len={ROW_TOKENS} --batch-size=4 --micro-batch-size=1 --workers=2
        --precision=fp32 --device=cpu --replicate-every=off"""
    paths = [f"--model={model}", f"--data={data}", f"--out={out}"]
    seconds, peak = until_adapter(
        [os.environ["ZEROD"], "train", *paths, *flags.split()], out, threads=1
    )
    steps = read_lines(out / "metrics.jsonl")
    training = sum(step["seconds"] for step in steps)
    return Outcome(seconds, training, peak, statistics.mean(step["loss"] for step in steps))


def run_trl(model: str, data: Path, processes: int, settings: dict[str, object]) -> Outcome:
    out = data.with_name("out")
    script = [str(Path(__file__).with_name("trl_peer.py")), model, str(data), str(out)]
    command = [*(torchrun(processes) if processes > 1 else [sys.executable]), *script]
    seconds, peak = until_adapter([*command, json.dumps(settings)], out, threads=2 // processes)
    report = json.loads((out / "report.json").read_text())
    return Outcome(seconds, report["seconds"], peak, report["loss"])


def compare(model: str, data: Path, rounds: int) -> None:
    trainers = {"zerod": functools.partial(run_zerod, model, data)} | {
        f"TRL, {name}": functools.partial(run_trl, model, data, *setup)
        for name, setup in SETUPS.items()
    }
    print("| | to the adapter, s | training, s | memory, GiB | mean loss |\n|---|---|---|---|---|")
    first: dict[str, Outcome] = {}
    for name, trainer in trainers.items():
        outcome = first[name] = trainer()
        print(
            f"| {name} | {outcome.seconds:.1f} | {outcome.training_seconds:.1f}"
            f" | {outcome.peak_bytes / 2**30:.2f} | {outcome.loss:.3f} |",
            flush=True,
        )
        if not abs(outcome.loss / first["zerod"].loss - 1) <= LOSS_TOLERANCE:
            sys.exit("The losses differ, so a ratio would mean nothing.")
    memory = first.pop("zerod").peak_bytes
    fastest = min(first, key=lambda name: first[name].seconds)
    own, peer = take_turns({name: trainers[name] for name in ("zerod", fastest)}, rounds).values()
    print(f"\nzerod's speed against {fastest}:")
    for title, key in (("to the adapter", "seconds"), ("in training", "training_seconds")):
        ratio = speed_ratio([getattr(o, key) for o in own], [getattr(o, key) for o in peer])
        print(f"- {title}: {ratio}")
    leanest = min(outcome.peak_bytes for outcome in first.values())
    print(f"Its memory is {memory / first[fastest].peak_bytes:.2f} of that set-up's,", end=" ")
    print(f"and {memory / leanest:.2f} of the leanest's.")


def main() -> None:
    import huggingface_hub

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id")
    parser.add_argument("--chats", type=int, default=48)
    parser.add_argument("--rounds", type=int, choices=T_95, default=3)
    arguments = parser.parse_args()
    files = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    model = huggingface_hub.snapshot_download(arguments.model, allow_patterns=files)

    print(f"TRL {importlib.metadata.version('trl')}, two cores of {cpu_name()}\n")
    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
        data = Path(folder, "chats.jsonl")
        write_chats(data, arguments.chats)
        compare(model, data, arguments.rounds)


if __name__ == "__main__":
    main()
