"""What every trainer is given: GPT-2 124M in bf16, its rows and its config."""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKERS = 2
ROW_TOKENS = 256
MICRO_BATCH = 2
BATCH = WORKERS * MICRO_BATCH
OPTIMIZER = {"lr": 1e-4, "weight_decay": 0.0}
CLIPPING = 1.0


def deepspeed_config(stage: int) -> dict[str, Any]:
    return {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "bf16": {"enabled": True},
        "gradient_clipping": CLIPPING,
        "zero_optimization": {"stage": stage},
    }


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = fields.get("flags", "").split()
    features = [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in flags]
    return f"{fields.get('model name', 'unknown')} ({', '.join(features)})"


@dataclass(frozen=True)
class Workload:
    dir: Path

    @property
    def model(self) -> Path:
        return self.dir / "model"

    @property
    def data(self) -> Path:
        return self.dir / "rows.jsonl"

    def write(self, steps: int) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(self.model)
        # Few distinct tokens, so that the loss falls fast and a wrong update would show.
        generator = random.Random(0)
        tokens = generator.sample(range(config.vocab_size), 500)
        with self.data.open("w") as rows:
            for _ in range(steps * BATCH):
                print(json.dumps({"input_ids": generator.choices(tokens, k=ROW_TOKENS)}), file=rows)

    def rows(self) -> list[list[int]]:
        return [json.loads(line)["input_ids"] for line in self.data.read_text().splitlines()]

    def zerod_command(self, stage: int, steps: int, out: Path) -> list[str]:
        config = self.dir / "config.json"
        optimizer = {"optimizer": {"type": "AdamW", "params": OPTIMIZER}}
        config.write_text(json.dumps(deepspeed_config(stage) | optimizer))
        flags = {"model": self.model, "data": self.data, "config": config, "out": out}
        numbers = {"steps": steps, "workers": WORKERS, "threads": 1}
        words = [f"--{name}={value}" for name, value in (flags | numbers).items()]
        return [os.environ["ZEROD"], "train", "--no-shuffle", *words]

    def peer_command(self, script: str, *arguments: str, restarts: int = 0) -> list[str]:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        options = ["--local-addr=127.0.0.1", f"--nproc-per-node={WORKERS}"]
        program = [str(Path(__file__).with_name(script)), str(self.dir), *arguments]
        return [*launcher, *options, f"--max-restarts={restarts}", *program]


def run(command: list[str]) -> None:
    """Shows the command's output only if it fails."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]
