"""The built-in models' logits against transformers', and LoRA's results in PEFT."""

import json
import os
import subprocess
from pathlib import Path

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers

BIN = Path(os.environ["ZEROD_BIN_DIR"])
VOCABULARY = 101
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
GPT2 = COMMON | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
LLAMA = COMMON | {"model_type": "llama", "hidden_size": 64, "intermediate_size": 48}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"max_position_embeddings": 256}
MISTRAL, QWEN2, QWEN3 = (LLAMA | {"model_type": name} for name in ("mistral", "qwen2", "qwen3"))
GEMMA3 = LLAMA | {"model_type": "gemma3_text", "head_dim": 16, "pad_token_id": 0}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ORIGINAL | {"type": "yarn"}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}

# As written, with the older spellings, and with each architecture's defaults for what is left out.
CONFIGS = {
    "gpt2": GPT2,
    "gpt2-options": GPT2
    | {"activation_function": "relu", "n_inner": 40, "tie_word_embeddings": False}
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "llama2": LLAMA | {"num_key_value_heads": None, "rope_scaling": None, "pretraining_tp": 2},
    "llama3": LLAMA | {"rope_theta": 5e3, "rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "llama-options": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "hidden_act": "gelu"},
    "linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "yarn": QWEN2 | {"rope_theta": 100.0, "rope_scaling": YARN},
    "yarn-bounds": LLAMA
    | {"rope_scaling": YARN | {"beta_fast": 6, "beta_slow": 0.5, "truncate": False}},
    "yarn-gain": LLAMA | {"rope_scaling": YARN | {"attention_factor": 1.5}},
    "yarn-mscale": LLAMA | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "mistral": MISTRAL | {"sliding_window": None, "head_dim": 8, "attention_bias": True},
    "mistral-window": MISTRAL | {"sliding_window": 7},
    "qwen2": QWEN2 | WINDOW | {"use_sliding_window": False},
    "qwen2-window": QWEN2 | WINDOW,
    "qwen3": QWEN3,
    "qwen3-options": QWEN3
    | WINDOW
    | {"attention_bias": True, "head_dim": 12}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3": GEMMA3,
    "gemma3-options": GEMMA3
    | {"sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
    | {"rope_theta": 5e3, "rope_local_base_freq": 50.0, "tie_word_embeddings": False}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def save_random_model(config, folder, dtype=torch.float32, **options):
    """Returns it. No parameter is constant, and attention is far from even."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **options)
    return load(folder)


def random_examples():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (n,), generator=generator) for n in (60, 1, 9, 9, 5)]


@torch.no_grad()
def logits_of(model, examples):
    return torch.cat([model(ids[None]).logits[0] for ids in examples])


def assert_same_logits(model, folders, examples, tolerance=2e-5):
    for folder in folders:
        lines = (" ".join(map(str, ids.tolist())) + "\n" for ids in examples)
        (folder / "examples.txt").write_text("".join(lines))
    subprocess.run([BIN / "logits_driver", *folders], check=True)
    expected = logits_of(model, examples)
    for folder in folders:
        actual = torch.from_file(str(folder / "logits.bin"), size=expected.numel())
        torch.testing.assert_close(actual.view_as(expected), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_in_both_spellings_of_the_config(name, tmp_path):
    model = save_random_model(CONFIGS[name], tmp_path / "new")
    model.save_pretrained(tmp_path / "old")
    (tmp_path / "old/config.json").write_text(json.dumps(CONFIGS[name]))
    assert_same_logits(model, [tmp_path / "new", tmp_path / "old"], random_examples())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_logits_match_from_shards_of_any_type(dtype, tmp_path):
    model = save_random_model(QWEN3, tmp_path / "model", dtype, max_shard_size="60KB")
    assert (tmp_path / "model/model.safetensors.index.json").exists()
    assert_same_logits(model, [tmp_path / "model"], random_examples())


@pytest.mark.parametrize("config", [GPT2, QWEN2 | {"tie_word_embeddings": True}])
def test_logits_match_without_the_prefix(config, tmp_path):
    model = save_random_model(config, tmp_path / "model")
    model.base_model.save_pretrained(tmp_path / "base")
    assert_same_logits(model, [tmp_path / "base"], random_examples())


def test_logits_of_a_real_model_match(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for file in ("config.json", "model.safetensors"):
        (tmp_path / file).symlink_to(huggingface_hub.hf_hub_download(name, file))
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(__doc__ * 6)["input_ids"])
    assert_same_logits(load(tmp_path), [tmp_path], [ids, ids[:20]], tolerance=5e-4)


@pytest.mark.parametrize(
    ("config", "targets"),
    [
        (GPT2, None),
        (GPT2, ["attn.c_proj", "c_fc"]),
        (QWEN2, None),
        (QWEN3, "all-linear"),
        (MISTRAL, r".*\.1\.mlp\.(up|down)_proj"),
    ],
)
def test_peft_loads_the_adapter_and_gets_the_merged_model(config, targets, tmp_path):
    base = save_random_model(config, tmp_path / "base")
    examples = random_examples()
    before = logits_of(base, examples)
    rows = (json.dumps({"input_ids": ids.tolist()}) + "\n" for ids in examples[2:])
    (tmp_path / "rows.jsonl").write_text("".join(rows))
    flags = "--model base --data rows.jsonl --out out --steps 3 --lr 0.01 --stage 3 --workers 2"
    flags += " --threads 1 --lora-rank 3 --lora-alpha 4.5 --lora-dropout 0.1"
    if targets:
        flags += " --lora-targets " + (targets if isinstance(targets, str) else ",".join(targets))
    subprocess.run([BIN / "zerod", "train", *flags.split()], cwd=tmp_path, check=True)

    own = peft.LoraConfig(r=3, target_modules=targets, fan_in_fan_out=config is GPT2)
    expected = peft.get_peft_model_state_dict(peft.get_peft_model(base, own))
    saved = safetensors.torch.load_file(tmp_path / "out/adapter/adapter_model.safetensors")
    assert {k: v.shape for k, v in saved.items()} == {k: v.shape for k, v in expected.items()}

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/adapter")
    merged = load(tmp_path / "out/model")
    assert type(merged).__name__ == merged.config.architectures[0]
    after = logits_of(adapted, examples)
    assert (after - before).abs().max() > 0.01
    torch.testing.assert_close(logits_of(merged, examples), after, atol=2e-5, rtol=0)
    torch.testing.assert_close(
        merged.state_dict(), adapted.merge_and_unload().state_dict(), atol=1e-6, rtol=0
    )
