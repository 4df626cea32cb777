"""Runs the engine and compiled PyTorch in turn, on GPUs, and prints speed and memory.

It needs PyTorch and nothing else. Each trainer gets a folder that holds:

  task.json    the device, the model's config.json, the DeepSpeed config, the lengths of a row's
               examples, whether to profile, and the next two's layout
  weights.bin  the initial weights, in bf16, end to end
  ids.bin      the tokens, in int64: [laps, steps in a lap, workers, rows, tokens in a row]

Each rank writes the fields of a Result to rank-N.json there. To profile, it then repeats the last
lap, and writes a Chrome trace to trace-N.json.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from plain_models import Config, flops_per_token, make_model
from speed import LOSS_TOLERANCE
from workload import CLIPPING, NO_DROPOUT, OPTIMIZER, cpu_name, run

LAP_STEPS = 5  # The device is waited for, and the time taken, after each lap. The first warms up.
COMPARED_STEPS = 10  # Differences of rounding grow as training goes on.
NORM_TOLERANCE = 0.02
PACKING = [7, 4, 3, 1, 1]  # The shares of a packed row that its examples take.
PROFILE_ROWS = 25

# Each peer's title, by the stage of zerod that it is held against.
PEERS = {
    "fsdp2": {2: "FSDP2, no resharding", 3: "FSDP2, resharding"},
    "unsharded": {2: "PyTorch, unsharded", 3: "PyTorch, unsharded"},
}

# Dense bf16 TFLOP/s by NVIDIA's data sheets, for the first key that is in the card's name.
PEAKS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}


@dataclass(frozen=True)
class Model:
    config: Config
    rows: int  # In a worker's micro-batch.
    row_tokens: int


GPT2 = NO_DROPOUT | {"vocab_size": 50257, "n_positions": 1024}
# Llama 3.2 1B's shape.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}
TINY_LLAMA = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
MODELS = {
    "gpt2": Model(GPT2 | {"n_embd": 768, "n_head": 12, "n_layer": 12}, 16, 1024),
    "llama-1b": Model(LLAMA, 4, 2048),
    # To try the benchmark itself.
    "gpt2-tiny": Model(
        GPT2 | {"vocab_size": 5003, "n_embd": 256, "n_head": 4, "n_layer": 2}, 2, 64
    ),
    "llama-tiny": Model(LLAMA | TINY_LLAMA | {"vocab_size": 5003}, 2, 64),
}


@dataclass(frozen=True)
class Result:
    laps: list[float]  # In seconds.
    losses: list[float]
    first_norm: float  # Of the first step's gradient.
    # Peaks of the allocator's count on a GPU, and of resident memory on a CPU.
    allocated_bytes: int
    reserved_bytes: int

    @property
    def lap_seconds(self) -> float:
        return statistics.median(self.laps[1:])


def describe_device(device: str) -> tuple[str, float]:
    """Its name, and its peak in FLOP/s."""
    name = torch.cuda.get_device_name() if device == "cuda" else cpu_name()
    for key, peak in PEAKS.items():
        if key in name:
            return f"{name}, whose peak is {peak} TFLOP/s by its data sheet", peak * 1e12
    # Not every CPU has instructions for bf16.
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    matrix, tries = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        tries.append(time.perf_counter() - start)
    flops = 2 * size**3 / min(tries)
    return f"{name}, whose peak is {flops / 1e12:.3g} TFLOP/s by one large product", flops


def new_tensor(file: Path, count: int, dtype: Any) -> Any:
    """Writing to it writes to the file."""
    return torch.from_file(str(file), shared=True, size=count, dtype=dtype)


def write_inputs(dir: Path, model: Model, workers: int, laps: int) -> dict[str, Any]:
    """Returns their layout."""
    torch.manual_seed(0)
    parameters = dict(make_model(model.config).named_parameters())
    sizes = [parameter.numel() for parameter in parameters.values()]
    weights = new_tensor(dir / "weights.bin", sum(sizes), torch.bfloat16)
    offsets = {}
    for name, values in zip(parameters, weights.split(sizes), strict=True):
        offsets[name] = values.storage_offset()
        if parameters[name].dim() == 2:
            values.copy_(torch.randn(len(values)).mul_(0.02))
        else:
            values.fill_(name.endswith("weight"))
    # Few distinct tokens, so that the loss falls fast and a wrong update would show.
    shape = [laps, LAP_STEPS, workers, model.rows, model.row_tokens]
    tokens, count = torch.randperm(model.config["vocab_size"])[:500], math.prod(shape)
    new_tensor(dir / "ids.bin", count, torch.int64).copy_(tokens[torch.randint(500, (count,))])
    return {"offsets": offsets, "ids_shape": shape}


def print_profile(trace: Path, device: str) -> None:
    """A step's costliest kernels. On a CPU they are operators, which may nest."""
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if device == "cuda" else ("cpu_op",)
    times = defaultdict(list)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") in kinds:
            times["all"].append(event["dur"] / 1000)
            times[event["name"][:120]].append(event["dur"] / 1000)
    if not times:
        sys.exit(f"The profiler recorded no {kinds[0]}.")
    print(f"{'ms a step':>12}{'calls':>8}", file=sys.stderr)
    for name, each in sorted(times.items(), key=lambda row: -sum(row[1]))[:PROFILE_ROWS]:
        print(f"{sum(each) / LAP_STEPS:12.3f}{len(each) / LAP_STEPS:8g}  {name}", file=sys.stderr)


def train(dir: Path, arguments: argparse.Namespace, program: list[str]) -> Result:
    workers = arguments.workers
    limit = ["timeout", "--verbose", "--foreground", "--kill-after=45", str(arguments.timeout)]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    run([*limit, *launcher, *program, str(dir)], quiet=False)
    files = [dir / f"rank-{rank}.json" for rank in range(workers)]
    ranks = [Result(**json.loads(file.read_text())) for file in files]
    for file in files:
        file.unlink()
    return replace(
        ranks[0],
        allocated_bytes=max(rank.allocated_bytes for rank in ranks),
        reserved_bytes=max(rank.reserved_bytes for rank in ranks),
    )


def print_row(name: str, result: Result, lap_tokens: int, peak_tokens: float) -> None:
    rate, timed = lap_tokens / result.lap_seconds, result.laps[1:]
    print(
        f"| {name} | {rate:,.0f} ({lap_tokens / max(timed):,.0f} to {lap_tokens / min(timed):,.0f})"
        f" | {rate / peak_tokens:.1%} | {result.allocated_bytes / 2**30:.2f}"
        f" | {result.reserved_bytes / 2**30:.2f}"
        f" | {result.losses[0]:.3f} to {result.losses[-1]:.3f} |",
        flush=True,
    )


def print_ratios(name: str, zerod: Result, peer: Result) -> bool:
    """Returns whether the two trained alike."""
    pairs = list(zip(zerod.losses, peer.losses, strict=True))[:COMPARED_STEPS]
    differences = [abs(ours - theirs) for ours, theirs in pairs]
    norms = abs(zerod.first_norm / peer.first_norm - 1)
    print(
        f"| {name} | {peer.lap_seconds / zerod.lap_seconds:.2f}"
        f" | {zerod.allocated_bytes / peer.allocated_bytes:.2f}"
        f" | {zerod.reserved_bytes / peer.reserved_bytes:.2f}"
        f" | {max(differences):.4f} | {norms:.2%} |",
        flush=True,
    )
    return norms <= NORM_TOLERANCE and all(x <= LOSS_TOLERANCE["bf16"] for x in differences)


def compare(dir: Path, model: Model, arguments: argparse.Namespace, peak: float) -> bool:
    """Returns whether the trainers agree."""
    workers = arguments.workers
    lengths = [model.row_tokens * share // sum(PACKING) for share in PACKING]
    lengths = lengths if arguments.packed else [model.row_tokens]
    task = write_inputs(dir, model, workers, 1 + arguments.laps)
    task |= {"device": arguments.device, "model": model.config, "lengths": lengths}
    task |= {"profile": arguments.profile}
    lap_tokens = LAP_STEPS * workers * model.rows * model.row_tokens
    peak_tokens = workers * peak / flops_per_token(make_model(model.config), lengths)
    print("| | tokens a second | share of the peak | allocated, GiB | reserved, GiB | loss |")
    print("|---|---|---|---|---|---|", flush=True)
    results: dict[str, Result] = {}
    pairs = []
    for stage in arguments.stages:
        task["config"] = {
            "train_batch_size": workers * model.rows,
            "train_micro_batch_size_per_gpu": model.rows,
            "bf16": {"enabled": True},
            "gradient_clipping": CLIPPING,
            "optimizer": {"type": "AdamW", "params": OPTIMIZER},
            "zero_optimization": {"stage": stage},
        }
        (dir / "task.json").write_text(json.dumps(task))
        zerod = f"zerod, stage {stage}"
        programs = {zerod: ["--no-python", os.environ["ENGINE_BENCH"]]}
        for peer in arguments.peers:
            pairs.append((zerod, PEERS[peer][stage]))
            programs[PEERS[peer][stage]] = [str(Path(__file__).with_name("compiled_peer.py")), peer]
        for name, program in programs.items():
            if name not in results:
                results[name] = train(dir, arguments, program)
                print_row(name, results[name], lap_tokens, peak_tokens)
                if arguments.profile:
                    print_profile(dir / "trace-0.json", arguments.device)

    print("\n| ratio | speed | allocated | reserved", end=" ")
    print("| loss differs by | first gradient's norm differs by |\n|---|---|---|---|---|---|")
    return all([print_ratios(f"{a} / {b}", results[a], results[b]) for a, b in pairs])


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workers", type=count, help="default: one for each GPU")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "llama-1b"])
    parser.add_argument("--stages", nargs="+", type=int, choices=[2, 3], default=[2, 3])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--packed", action="store_true", help="several examples in each row")
    parser.add_argument("--profile", action="store_true", help="list each trainer's kernels")
    parser.add_argument("--laps", type=count, default=5, help=f"timed, of {LAP_STEPS} steps each")
    parser.add_argument("--rows", type=count, help="in a micro-batch; the defaults suit 80 GB")
    parser.add_argument("--timeout", type=count, default=900, help="seconds for one trainer's run")
    arguments = parser.parse_args()
    gpus = torch.cuda.device_count() if arguments.device == "cuda" else 0
    arguments.workers = arguments.workers or max(gpus, 1)
    if arguments.device == "cuda" and arguments.workers > gpus:
        parser.error(f"PyTorch {torch.__version__} sees {gpus} GPUs, and each worker needs one")
    if arguments.device == "cpu":
        torch.set_num_threads(1)  # As a worker has.

    device, peak = describe_device(arguments.device)
    torch.cuda.empty_cache()
    print(f"{arguments.workers} × {device}. PyTorch {torch.__version__}, bf16.")
    agree = True
    for name in arguments.models:
        model = replace(MODELS[name], rows=arguments.rows or MODELS[name].rows)
        print(f"\n{name}: {model.rows} rows of {model.row_tokens} tokens a worker and step\n")
        with tempfile.TemporaryDirectory(prefix="zerod-bench-") as folder:
            agree &= compare(Path(folder), model, arguments, peak)
    if not agree:
        sys.exit(
            f"The losses differ by more than {LOSS_TOLERANCE['bf16']}, or the norms by more than"
            f" {NORM_TOLERANCE:.0%}: the ratios mean nothing."
        )


if __name__ == "__main__":
    main()
