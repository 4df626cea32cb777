"""Adapters that go between zerod and PEFT."""

import json

import peft
import pytest
import tiny_models as tiny
import torch
import transformers
from commands import ZEROD, call, metrics

slow = pytest.mark.slow
ADAPTERS = {
    "plain": peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"),
    "rslora": peft.LoraConfig(
        r=4, use_rslora=True, target_modules=["o_proj"], layers_to_transform=1
    ),
    "saved": peft.LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["lm_head"]),
    "tokens": peft.LoraConfig(
        r=2,
        target_modules=["o_proj"],
        trainable_token_indices={"embed_tokens": [9, 7], "lm_head": [9, 7]},
    ),
    "dora": peft.LoraConfig(r=2, target_modules=["o_proj"], use_dora=True),
    "experts": peft.LoraConfig(
        r=2,
        target_modules=["o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    ),
    "ia3": peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def save_adapter(base, config, folder):
    model = peft.get_peft_model(tiny.load(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("llama", name) for name in ("plain", "rslora", "saved", "tokens")),
        *(pytest.param("llama", name, marks=slow) for name in ("dora", "ia3", "prompt")),
        *(pytest.param("phi3", name, marks=slow) for name in ("plain", "saved", "tokens")),
        pytest.param("qwen3_moe", "experts", marks=slow),
    ],
)
def test_an_adapter_of_pefts_goes_on_as_it_would_there(kind, name, tmp_path):
    base, out, rows = tmp_path / "base", tmp_path / "out", tiny.ragged_rows()
    tiny.save_model(kind, base)
    model = save_adapter(base, ADAPTERS[name], tmp_path / "adapter")
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    done = tiny.train(base, data, out, "--adapter", tmp_path / "adapter", "--stage=3")
    is_built_in = kind == "llama" and name not in ("dora", "ia3", "prompt")
    assert ("transformers' own" not in done.stdout) == is_built_in
    losses = [line["loss"] for line in metrics(out)]
    assert losses == pytest.approx(tiny.reference_losses(model, rows), abs=1e-5)

    expected = pytest.approx(tiny.mean_loss(model, rows).item(), abs=1e-5)
    loaded = peft.PeftModel.from_pretrained(tiny.load(base), out / "adapter")
    assert tiny.mean_loss(loaded, rows).item() == expected
    if name != "prompt":
        assert tiny.mean_loss(tiny.load(out / "model"), rows).item() == expected


def test_an_adapter_that_peft_saved_with_grown_tables_goes_on(tmp_path):
    base, rows = tiny.save_model("llama", tmp_path / "base"), tiny.ragged_rows()
    base.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"]))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    tiny.train(tmp_path / "adapter", data, out, "--implementation=native")
    losses = [line["loss"] for line in metrics(out)]
    assert losses == pytest.approx(tiny.reference_losses(model, rows), abs=1e-5)


def test_an_adapter_as_the_model_means_what_it_does_to_transformers(tmp_path):
    rows, adapter = tiny.ragged_rows(), tmp_path / "adapter"
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    tiny.save_model("llama", tmp_path / "base")
    save_adapter(tmp_path / "base", ADAPTERS["plain"], adapter)
    losses = []
    for with_weights in False, True:
        if with_weights:
            tiny.save_model("llama", tmp_path / "other", seed=1).save_pretrained(adapter)
        losses.append(tiny.mean_loss(tiny.load(adapter), rows).item())
        assert tiny.evaluate(adapter, data) == pytest.approx(losses[-1], abs=1e-5)
    assert abs(losses[0] - losses[1]) > 1e-3


@pytest.mark.parametrize(
    ("kind", "tied", "flags"),
    [
        ("llama", False, []),
        ("llama", True, []),
        ("llama", True, ["--lora-modules-to-save=embed_tokens"]),
        pytest.param("phi3", False, [], marks=slow),
        pytest.param("phi3", True, [], marks=slow),
    ],
)
def test_new_tokens_are_generated_in_peft(kind, tied, flags, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    tiny.save_model(kind, base, tie_word_embeddings=tied)
    answers = {"a": "<yes>", "b": "<no>"}
    data = tiny.write_rows(tmp_path / "chats.jsonl", [tiny.chat(*two) for two in answers.items()])
    lora = "--lora-rank=8", "--lora-targets=all-linear", "--lr=0.02", "--steps=150", "--stage=3"
    call(
        *tiny.train_command(
            base, data, out, "--add-tokens=<yes>,<no>", "--batch-size=2", *lora, *flags
        )
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter")
    assert len(tokenizer) == tiny.VOCABULARY + 2
    rows = [tiny.chat_row(tokenizer, *two) for two in answers.items()]
    expected = pytest.approx(tiny.evaluate(out / "adapter", data), abs=1e-5)
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"),
        tiny.load(out / "model"),
    ):
        assert tiny.mean_loss(model, rows).item() == expected
        for row, answer in zip(rows, answers.values(), strict=True):
            prompt = torch.tensor([row["input_ids"][:-2]])
            generated = model.generate(input_ids=prompt, max_new_tokens=1, do_sample=False)
            assert tokenizer.decode(generated[0, -1]) == answer


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.ragged_rows())
    tiny.save_model("llama", base)
    save_adapter(base, ADAPTERS["plain"], adapter)

    def refusal(model, *flags):
        return tiny.train(
            model, data, tmp_path / "out", "--adapter", adapter, *flags, status=2
        ).stderr

    for changes, cause in [
        ({"hidden_size": 64}, "has the shape"),
        ({"num_hidden_layers": 1}, "has no model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"seed": 1}, "has other weights"),
    ]:
        tiny.save_model("llama", other := tmp_path / cause, **changes)
        assert "is for another base model" in (said := refusal(other))
        assert cause in said
    assert "has rank 4" in refusal(base, "--lora-rank=8")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "no pickle" in refusal(base)
    assert not (tmp_path / "out").exists()


@slow
def test_an_unmerged_adapter_of_a_real_model_is_small(tmp_path):
    data, out = (
        tiny.write_rows(tmp_path / "chats.jsonl", [tiny.chat("Hi", "Hello")]),
        tmp_path / "out",
    )
    flags = (
        "--lora-rank=8",
        "--lora-targets=all-linear",
        "--no-merge",
        "--steps=2",
        "--checkpoint-every=1",
    )
    call(
        *tiny.train_command(
            "HuggingFaceTB/SmolLM2-135M-Instruct", data, out, "--batch-size=2", *flags
        )
    )
    assert sum(file.stat().st_size for file in out.rglob("*") if file.is_file()) < 100e6
    assert not (out / "model").exists()
    config = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert transformers.AutoTokenizer.from_pretrained(out / "adapter").chat_template
    call(ZEROD, "export", out, "--out", tmp_path / "merged")
