"""`zerod train` against a PyTorch loop over transformers' own models."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

BIN = Path(os.environ["ZEROD_BIN_DIR"])
STEPS, BATCH, VOCABULARY = 20, 8, 101
OPTIMIZER = {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.1}
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
GPT2 = COMMON | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
GPT2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
LLAMA = COMMON | {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
MODELS = {
    "gpt2": transformers.GPT2Config(**GPT2),
    "llama": transformers.LlamaConfig(**LLAMA),
    "gpt2-options": transformers.GPT2Config(
        **GPT2, activation_function="gelu", n_inner=40, scale_attn_by_inverse_layer_idx=True
    ),
    "llama-options": transformers.LlamaConfig(
        **LLAMA,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        head_dim=16,
        pad_token_id=5,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    ),
}
EVERY_LAYOUT = [(stage, workers) for stage in range(4) for workers in (1, 2, 3)]


def uneven_rows():
    generator = random.Random(0)
    rows = []
    for _ in range(STEPS * BATCH):
        ids = [generator.randrange(20) for _ in range(generator.randint(3, 32))]
        prompt = generator.randrange(len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def train_in_pytorch(model, rows):
    """Returns each step's loss and gradient norm."""
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [parameter]} | ({} if name in decayed else {"weight_decay": 0})
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, **OPTIMIZER)

    def padded(batch, key, filler):
        return torch.tensor([row[key] + [filler] * (32 - len(row[key])) for row in batch])

    history = []
    for step in range(STEPS):
        batch = rows[step * BATCH : (step + 1) * BATCH]
        loss = model(padded(batch, "input_ids", 0), labels=padded(batch, "labels", -100)).loss
        loss.backward()
        history += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()]
        optimizer.step()
        optimizer.zero_grad()
    return history


@pytest.mark.parametrize("name", MODELS)
def test_losses_norms_and_weights_match_pytorch(name, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(MODELS[name]).train()
    model.save_pretrained(tmp_path / "model")
    rows = uneven_rows()
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": OPTIMIZER},
        "zero_optimization": {"stage3_param_persistence_threshold": 100},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = train_in_pytorch(model, rows)

    for stage, workers in [(3, 2)] if name.endswith("options") else EVERY_LAYOUT:
        out = tmp_path / f"out-{stage}-{workers}"
        flags = f"--model model --data rows.jsonl --config config.json --out {out.name}"
        flags += f" --steps {STEPS} --no-shuffle --stage {stage} --workers {workers}"
        subprocess.run([BIN / "zerod", "train", *flags.split()], cwd=tmp_path, check=True)
        metrics = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        actual = [step[key] for step in metrics for key in ("loss", "grad_norm")]
        assert actual == pytest.approx(expected, abs=1e-4)
        trained = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
        torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_starts_at_the_loss_that_transformers_gives(name, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for key in ("resid_pdrop", "embd_pdrop", "attn_pdrop"):
        if hasattr(model.config, key):
            setattr(model.config, key, 0)
    model.save_pretrained(tmp_path / "model")
    ids = tokenizer(Path(__file__).read_text())["input_ids"][:400]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": ids}))
    loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss
    loss.backward()
    norm = torch.stack([p.grad.double().square().sum() for p in model.parameters()]).sum().sqrt()

    flags = "--model model --data rows.jsonl --out out --steps 1 --batch-size 1 --stage 3"
    command = [BIN / "zerod", "train", *flags.split(), "--precision", "fp32"]
    subprocess.run(command, cwd=tmp_path, check=True)
    step = json.loads((tmp_path / "out/metrics.jsonl").read_text())
    assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


@pytest.mark.parametrize("example", ["autoencoder", "distill"])
def test_torchrun_starts_a_library_program(example):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run([*launcher, *options, BIN / example], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    # Only rank 0 prints, so two worlds of one rank would print every line twice.
    lines = result.stdout.splitlines()
    assert len(lines) == len({line.split(b":")[0] for line in lines}) > 0
