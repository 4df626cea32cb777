"""Trains two Llamas that are far larger than 8 GB in that much memory, and checks the plan.

It needs 60 GB of disk for the first, or 37 without its checkpoint, and 14 for the second.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from trainers import plan_zerod, watch
from workload import cpu_name, read_lines

LIMIT, TOLERANCE, STEPS, TOKENS = 8e9, 0.15, 3, 128
CASES = {
    "disk": (
        {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
        },
        "--precision=fp32 --nvme-path={folder} --export-dtype=bf16",
    ),
    # Llama 2 7B's shape.
    "qlora": (
        {},
        "--precision=bf16 --lora-rank=8 --lora-targets=all-linear --quantize=nf4 --no-merge",
    ),
}


def write_model(config: transformers.LlamaConfig, folder: Path) -> None:
    """With random weights in bf16, a file for each."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    largest = max(tensor.numel() for tensor in shapes.values())
    noise = torch.randn(largest + len(shapes), dtype=torch.bfloat16) * 0.01
    files = {name: f"{number}.safetensors" for number, name in enumerate(shapes)}
    for number, (name, like) in enumerate(shapes.items()):
        value = noise[number:][: like.numel()].view(like.shape) + (like.dim() == 1)
        safetensors.torch.save_file({name: value}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(name: str, folder: Path, more: list[str]) -> bool:
    shape, own_flags = CASES[name]
    config, out = transformers.LlamaConfig.from_dict(shape), folder / "out"
    is_loaded = name == "qlora"
    write_model(config, folder / "model") if is_loaded else config.save_pretrained(folder / "model")
    ids = random.Random(0).choices(range(100), k=TOKENS)
    (folder / "rows.jsonl").write_text(4 * (json.dumps({"input_ids": ids}) + "\n"))
    flags = f"""--model={folder}/model --data={folder}/rows.jsonl --steps={STEPS} --workers=2
        --stage=3 --batch-size=2 --lr=1e-4 --checkpoint-seconds=0 --replicate-every=off
        {own_flags.format(folder=folder)}""".split()
    flags += more if is_loaded else ["--from-scratch", *more]
    plan = plan_zerod(*flags)
    resident = watch([os.environ["ZEROD"], "train", f"--out={out}", *flags])
    peak = max(json.loads((out / "summary.json").read_text())["peak_rss_bytes"])
    steps = read_lines(out / "metrics.jsonl")
    ratio = plan["bytes_per_worker"] / peak
    print(
        f"| {name} | {plan['parameters'] / 1e9:.2f}B "
        f"| {plan['disk_bytes'] * plan['workers'] / 1e9:.1f} | {resident / 1e9:.2f} "
        f"| {peak / 1e9:.2f} | {ratio:.2f} "
        f"| {statistics.median(s['seconds'] for s in steps[1:]):.0f} "
        f"| {steps[0]['loss']:.2f} to {steps[-1]['loss']:.2f} "
        f"| {any(out.glob('checkpoints/step-*'))} |",
        flush=True,
    )
    return bool(resident < LIMIT and abs(ratio - 1) <= TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dir", help="where the files go (default: TMPDIR)")
    arguments, more = parser.parse_known_args()
    print(f"On {cpu_name()}\n")
    print(
        "| case | parameters | on disk, GB | all processes, GB | a rank, GB | plan / rank "
        "| step, s | loss | saved |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    within = True
    for name in arguments.cases:
        with tempfile.TemporaryDirectory(prefix="zerod-bench-", dir=arguments.dir) as folder:
            within &= measure(name, Path(folder), more)
    if not within:
        sys.exit(f"A case took over 8 GB, or its plan is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
