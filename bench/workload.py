"""What every trainer is given: a model, its rows and its config."""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKERS = 2
MICRO_BATCH = 2
BATCH = WORKERS * MICRO_BATCH
OPTIMIZER = {"lr": 1e-4, "weight_decay": 0.0}
CLIPPING = 1.0

NO_DROPOUT = {"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": NO_DROPOUT,
    # Ten times its parameters.
    "gpt2-1.2b": NO_DROPOUT | {"n_embd": 1792, "n_head": 28, "n_layer": 30},
    # SmolLM2-135M's shape.
    "llama": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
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
    name: str = "gpt2"
    precision: str = "bf16"
    row_tokens: int = 256

    @staticmethod
    def load(dir: Path) -> "Workload":
        """The one that was written there."""
        return Workload(dir, *json.loads((dir / "workload.json").read_text()))

    @property
    def model(self) -> Path:
        return self.dir / "model"

    @property
    def data(self) -> Path:
        return self.dir / "rows.jsonl"

    def write(self, steps: int, weights: bool = True) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        settings = [self.name, self.precision, self.row_tokens]
        (self.dir / "workload.json").write_text(json.dumps(settings))
        config = transformers.AutoConfig.for_model(**MODELS[self.name])
        source = transformers.AutoModelForCausalLM.from_config(config) if weights else config
        source.save_pretrained(self.model)
        # Few distinct tokens, so that the loss falls fast and a wrong update would show.
        generator = random.Random(0)
        tokens = generator.sample(range(config.vocab_size), 500)
        with self.data.open("w") as rows:
            for _ in range(steps * BATCH):
                ids = generator.choices(tokens, k=self.row_tokens)
                print(json.dumps({"input_ids": ids}), file=rows)

    def deepspeed_config(self, stage: int) -> dict[str, Any]:
        return {
            "train_batch_size": BATCH,
            "train_micro_batch_size_per_gpu": MICRO_BATCH,
            "bf16": {"enabled": self.precision == "bf16"},
            "gradient_clipping": CLIPPING,
            "zero_optimization": {"stage": stage},
        }

    def rows(self) -> list[list[int]]:
        return [json.loads(line)["input_ids"] for line in self.data.read_text().splitlines()]

    def zerod_command(self, stage: int, steps: int, out: Path) -> list[str]:
        config = self.dir / "config.json"
        optimizer = {"optimizer": {"type": "AdamW", "params": OPTIMIZER}}
        config.write_text(json.dumps(self.deepspeed_config(stage) | optimizer))
        flags = {"model": self.model, "data": self.data, "config": config, "out": out}
        numbers = {"steps": steps, "workers": WORKERS, "threads": 1}
        words = [f"--{name}={value}" for name, value in (flags | numbers).items()]
        # No peer has replicas. A job file's value gives way to a flag.
        job = self.dir / "job.yaml"
        job.write_text('replicate_every: "off"')
        return [os.environ["ZEROD"], "train", f"--job={job}", "--no-shuffle", *words]

    def peer_command(self, script: str, *arguments: str, restarts: int = 0) -> list[str]:
        program = [str(Path(__file__).with_name(script)), str(self.dir), *arguments]
        return [*torchrun(WORKERS), f"--max-restarts={restarts}", *program]


def torchrun(processes: int) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]


def run(command: list[str], quiet: bool = True, threads: int = 1) -> None:
    """Its output goes to standard error: if `quiet`, only after a failure."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "DS_ACCELERATOR": "cpu"}
    os.sync()  # Or the last run's files would be written out during this one.
    environment["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for PyTorch's tensors, as zerod has.
    output = subprocess.PIPE if quiet else sys.stderr.fileno()
    result = subprocess.run(
        command, env=environment, stdout=output, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode != 0:
        sys.exit(f"{result.stdout or ''}{' '.join(command)} failed")


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]
