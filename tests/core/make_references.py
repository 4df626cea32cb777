"""Writes tests/fixtures/core/*.jsonl: what DeepSpeed and transformers themselves compute.

Run it with the Python of bench/environment.yml after either library's version changes.
"""

import json
import random
from pathlib import Path
from unittest import mock

import torch
import transformers
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.fp16 import loss_scaler
from deepspeed.runtime.precision_config import get_float16_config

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures" / "core"


def schedules():
    linear = {"warmup_num_steps": 4, "warmup_type": "linear"}
    rates = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.2}
    ratios = {"warmup_min_ratio": 0.25, "cos_min_ratio": 0.1}
    sweep = {
        "lr_range_test_min_lr": 0.01,
        "lr_range_test_step_size": 3,
        "lr_range_test_step_rate": 2.5,
    }
    for kind, params in [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_num_steps": 1}),
        ("WarmupLR", {"warmup_num_steps": 5, **rates}),
        ("WarmupLR", linear),
        ("WarmupDecayLR", {"total_num_steps": 9, "warmup_num_steps": 3}),
        ("WarmupDecayLR", {"total_num_steps": 9, **linear, **rates}),
        ("WarmupDecayLR", {"total_num_steps": 3, **linear, **rates}),
        ("WarmupCosineLR", {"total_num_steps": 9, "warmup_num_steps": 3}),
        ("WarmupCosineLR", {"total_num_steps": 9, **linear, **ratios}),
        ("WarmupCosineLR", {"total_num_steps": 3, **linear, **ratios}),
        ("LRRangeTest", {}),
        ("LRRangeTest", sweep),
        ("LRRangeTest", {**sweep, "lr_range_test_staircase": True}),
    ]:
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.5)
        scheduler = getattr(lr_schedules, kind)(optimizer, **params)
        used = []
        for _ in range(13):
            used.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
        config = {
            "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
            "scheduler": {"type": kind, "params": params},
        }
        yield {"config": json.dumps(config), "rates": used}


def cycles():
    decay = {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}
    for more in [
        {"cycle_first_step_size": 2000},
        {"cycle_momentum": False, **decay},
        {"cycle_second_step_size": 3, "cycle_min_mom": 0.5, "cycle_max_mom": 0.75, **decay},
        {"cycle_second_step_size": 0, "decay_lr_rate": 0.5},
        {"cycle_second_step_size": 7, "cycle_first_stair_count": 2},
        {"cycle_first_stair_count": 0, "cycle_second_stair_count": 3, **decay},
    ]:
        params = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.2, "cycle_first_step_size": 5} | more
        optimizer = torch.optim.Adam([torch.nn.Parameter(torch.zeros(1))])
        scheduler = lr_schedules.OneCycle(optimizer, **params)
        group = optimizer.param_groups[0]
        updates = []
        for _ in range(15):
            updates.append([group["lr"], *group["betas"]])
            scheduler.step()
        config = {
            "optimizer": {"type": "Adam"},
            "scheduler": {"type": "OneCycle", "params": params},
        }
        yield {"config": json.dumps(config), "updates": updates}


def loss_scales():
    rng = random.Random(0)
    for case in range(18):
        fp16 = {
            "enabled": True,
            "initial_scale_power": rng.randint(2, 6),
            "loss_scale_window": rng.randint(1, 4),
            "hysteresis": 1 + case % 3,
            "consecutive_hysteresis": case % 2 == 1,
            "min_loss_scale": rng.choice([1, 3]),
        }
        settings = get_float16_config({"fp16": fp16}).dynamic_loss_scale_args()
        scaler = loss_scaler.DynamicLossScaler(**settings)
        steps, used, failed = "", [], False
        while len(steps) < 40 and not failed:
            steps += "x" if rng.random() < 0.35 else "."
            used.append(scaler.cur_scale)
            try:
                scaler.update_scale(steps[-1] == "x")
            except Exception as error:
                if "already at minimum" not in str(error):
                    raise
                failed = True
        config = json.dumps({"fp16": fp16})
        yield {"config": config, "steps": steps, "scales": used, "failed": failed}


def models():
    gpt2 = {
        "vocab_size": 90,
        "n_positions": 80,
        "n_embd": 96,
        "n_head": 4,
        "n_layer": 2,
    }
    llama = {
        "vocab_size": 90,
        "hidden_size": 96,
        "intermediate_size": 112,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
    }
    grouped = {
        "num_key_value_heads": 2,
        "head_dim": 32,
        "attention_bias": True,
        "mlp_bias": True,
    }
    torch.manual_seed(0)
    for config in [
        transformers.GPT2Config(**gpt2),
        transformers.GPT2Config(**gpt2, n_inner=80, tie_word_embeddings=False),
        transformers.LlamaConfig(**llama, initializer_range=0.1),
        transformers.LlamaConfig(**llama, **grouped, tie_word_embeddings=True),
    ]:
        model = transformers.AutoModelForCausalLM.from_config(config)
        parameters = [
            [
                name,
                list(value.shape),
                round(value.mean().item(), 2),
                round(value.std().item(), 4),
            ]
            for name, value in model.named_parameters()
        ]
        yield {
            "config": json.dumps(json.loads(config.to_json_string())),
            "parameters": parameters,
        }


# The scaler asks for its rank only to decide whether to log.
with mock.patch.object(loss_scaler.dist, "get_rank", return_value=1):
    for cases in (schedules, cycles, loss_scales, models):
        lines = [json.dumps(case) + "\n" for case in cases()]
        (FIXTURES / f"{cases.__name__}.jsonl").write_text("".join(lines))
