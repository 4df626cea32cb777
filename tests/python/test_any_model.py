"""`zerod train` on models, tokenizers and templates that only transformers has."""

import contextlib
import json
import os
import signal

import pytest
import safetensors.torch
import tiny_models as tiny
import transformers
from commands import (
    ZEROD,
    access,
    call,
    in_background,
    metrics,
    running,
    signal_a_rank,
    summary,
    wait_until,
)

slow = pytest.mark.slow
CHATS = [("hi", "hello"), ("2+2", "é4"), ("why", "because"), ("ok", "yes"), ("no", "well then")]


def losses(out):
    return [line["loss"] for line in metrics(out)]


@pytest.mark.parametrize(
    ("kind", "stage"),
    [
        pytest.param(kind, stage, marks=[] if (kind, stage) in quick else slow)
        for quick in [[("gemma3_text", 3), ("qwen3_moe", 3)]]
        for kind in tiny.CONFIGS
        for stage in (2, 3)
    ],
)
def test_it_trains_as_transformers_does(kind, stage, tmp_path):
    model, rows, out = tiny.save_model(kind, tmp_path / "m"), tiny.ragged_rows(), tmp_path / "out"
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    done = tiny.train(tmp_path / "m", data, out, "--stage", stage)
    assert ("transformers' own" in done.stdout) == (kind not in ("llama", "gemma3_text"))
    assert losses(out) == pytest.approx(tiny.reference_losses(model, rows), abs=1e-5)
    tiny.assert_same_weights(tiny.load(out / "model"), model)


@slow
@pytest.mark.parametrize(
    ("kind", "packs"), [("phi3", True), ("gpt_oss", None), ("qwen3_5_text", None), ("mamba", False)]
)
def test_examples_never_see_each_other(kind, packs, tmp_path):
    model, tokenizer = tiny.save_model(kind, tmp_path / "m"), tiny.save_tokenizer(tmp_path / "m")
    data = tiny.write_rows(tmp_path / "chats.jsonl", [tiny.chat(*turns) for turns in CHATS])
    done = call(
        ZEROD,
        "eval",
        "--model",
        tmp_path / "m",
        "--data",
        data,
        "--precision=fp32",
        "--seq-len=40",
        "--json",
    )
    expected = tiny.mean_loss(model, [tiny.chat_row(tokenizer, *turns) for turns in CHATS])
    assert json.loads(done.stdout)["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert ("packed into" in done.stderr) != ("not packed" in done.stderr)
    assert packs in (None, "packed into" in done.stderr)


@slow
def test_it_keeps_its_bits_through_a_kill_and_a_resize(tmp_path):
    tiny.save_model("qwen3_moe", tmp_path / "m", attention_dropout=0.1)
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.ragged_rows(40))
    plain, out = tmp_path / "plain", tmp_path / "out"
    flags = "--steps=200", "--reproducible", "--micro-batch-size=2", "--checkpoint-every=20"
    call(*tiny.train_command(tmp_path / "m", data, plain, *flags, "--workers=1"))
    with running(
        *tiny.train_command(tmp_path / "m", data, out, *flags, "--stage=3", "--recompute")
    ):
        wait_until(lambda: len(metrics(out)) > 30)
        signal_a_rank(out, signal.SIGKILL)
        wait_until(lambda: len(metrics(out)) > 70)
        call(ZEROD, "resize", "1", "3", env=os.environ | access(out))
    assert summary(out)["recoveries"] == 1
    assert {line["workers"] for line in metrics(out)} == {2, 3}
    assert losses(out) == losses(plain)
    assert summary(out)["weights_hash"] == summary(plain)["weights_hash"]
    exported = call(ZEROD, "export", out, "--out", tmp_path / "again")
    assert summary(out)["weights_hash"] in exported.stdout


def test_transformers_reads_the_tokenizer_and_the_template_that_zerod_cannot(tmp_path):
    model, tokenizer = tiny.save_model("llama", tmp_path), tiny.save_tokenizer(tmp_path, True)
    template = tiny.TEMPLATE.replace("m.content", "m.content | center(0)")
    (tmp_path / "chat_template.jinja").write_text(template)
    data = tiny.write_rows(tmp_path / "chats.jsonl", [tiny.chat(*turns) for turns in CHATS])
    words = ZEROD, "eval", "--model", tmp_path, "--data", data, "--precision=fp32", "--json"
    done = call(*words)
    expected = tiny.mean_loss(model, [tiny.chat_row(tokenizer, *turns) for turns in CHATS])
    assert json.loads(done.stdout)["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert "transformers runs the tokenizer" in done.stderr
    assert "transformers renders the chats" in done.stderr
    assert "Unigram" in call(*words, "--implementation=native", status=2).stderr


@slow
def test_a_long_text_has_the_same_rows_by_either_tokenizer(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"line {i} é, and so on\n" for i in range(20000)))
    found = []
    for unigram in False, True:
        tiny.save_model("llama", tmp_path / "m")
        tiny.save_tokenizer(tmp_path / "m", unigram)
        tiny.train(tmp_path / "m", text, out := tmp_path / str(unigram), "--steps=1")
        found.append(json.loads((out / "job.json").read_text())["recorded"]["data"])
    assert found[0] == found[1]


@slow
def test_a_models_own_code_runs_only_with_the_flag(tmp_path):
    folder, mark, out = tmp_path / "m", tmp_path / "ran", tmp_path / "out"
    model, rows = tiny.save_model("phi3", folder), tiny.ragged_rows()
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w')\n"
        "class Config(transformers.Phi3Config):\n    model_type = 'own'\n"
        "class Model(transformers.Phi3ForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = model.config.to_dict() | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    env = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert "--trust-remote-code" in tiny.train(folder, data, out, status=2, env=env).stderr
    assert not mark.exists()
    tiny.train(folder, data, out, "--trust-remote-code", env=env)
    assert losses(out) == pytest.approx(tiny.reference_losses(model, rows), abs=1e-5)
    assert (out / "model" / "own.py").exists()
    refused = call(ZEROD, "export", out, "--out", tmp_path / "again", status=2, env=env)
    assert "--trust-remote-code" in refused.stderr


@slow
def test_what_cannot_be_trained_is_refused_by_name(tmp_path):
    folder, data = tmp_path / "m", tiny.write_rows(tmp_path / "rows.jsonl", tiny.ragged_rows())

    def refusal(*flags):
        return tiny.train(folder, data, tmp_path / "out", *flags, status=2).stderr

    tiny.save_model("phi3", folder)
    assert "phi3" in refusal("--implementation=native")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "fewer", {"format": "pt"})
    (tmp_path / "fewer").replace(folder / "model.safetensors")
    assert "lacks model.norm.weight" in refusal()
    (folder / "config.json").write_text('{"model_type": "unheard_of"}')
    assert "unheard_of" in refusal()
    transformers.BertConfig(**tiny.DENSE).save_pretrained(folder)
    assert "no causal language model" in refusal()


@slow
def test_a_cluster_trains_it_only_where_python_is_allowed(tmp_path, monkeypatch):
    root = tmp_path / "root"
    tiny.save_model("phi3", root / "m")
    rows = tiny.ragged_rows(40)
    tiny.write_rows(root / "a.jsonl", rows[:20])
    tiny.write_rows(root / "b.jsonl", rows[20:])
    settings = {"model": "m", "data": ["a.jsonl", "b.jsonl"], "data_weights": [1, 2], "out": "out"}
    settings |= {"workers": 2, "steps": 200, "eval_fraction": 0.2, "eval_every": 5, "patience": 2}
    settings |= {"lora_rank": 8, "lr": 0.02, "precision": "bf16", "set": {"wandb.enabled": True}}
    (root / "job.json").write_text(json.dumps(settings))
    monkeypatch.setenv("ZEROD_TOKEN", "a-token-for-this-test")
    monkeypatch.setenv("WANDB_MODE", "offline")
    with contextlib.ExitStack() as processes:
        start = lambda *words: processes.enter_context(in_background(ZEROD, *words))  # noqa: E731
        server = start("serve", "--state", tmp_path / "state", "--listen=127.0.0.1:0")
        monkeypatch.setenv("ZEROD_COORDINATOR", server.stdout.readline().strip())
        for flags in [], ["--allow-python"], ["--allow-python"]:
            start("worker", "--root", root, "--device=cpu", "--no-query", *flags).stdout.readline()
        job = call(ZEROD, "submit", "--job=job.json", cwd=root).stdout.strip()
        call(ZEROD, "wait", job)
        out = root / "out"
        for table in "jobs", "workers":
            assert max(map(len, call(ZEROD, table).stdout.splitlines())) <= 80
    held_out = {line["step"]: line["eval_loss"] for line in metrics(out) if "eval_loss" in line}
    assert list(held_out) == list(range(5, summary(out)["best_step"] + 11, 5))
    assert summary(out)["eval_loss"] == min(held_out.values())
    assert (out / "state" / "trackers" / "wandb-step").read_text() == str(len(metrics(out)))
    assert json.loads((out / "job.json").read_text())["data_weights"] == "1,2"
    tiny.load(out / "model")


def test_zerod_itself_reads_a_tokenizer_like_gemmas(tmp_path):
    model = tiny.save_model("gemma3_text", tmp_path, vocab_size=300)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{i:02X}>" for i in range(256))]
    merges = [("▁", "▁"), ("▁", "a"), ("a", "b"), ("ab", "▁")]
    tokens += ["▁", "a", "b", *map("".join, merges)]
    vocab = {token: i for i, token in enumerate(tokens)}
    transformers.GemmaTokenizer(vocab, merges, add_bos_token=True).save_pretrained(tmp_path)
    file = json.loads((tmp_path / "tokenizer.json").read_text())
    split = {"pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    file["pre_tokenizer"] = {"type": "Split"} | split  # As in the published files.
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    texts = ["ab ab  a é", " a<eos>b\n"]
    data = tiny.write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    encoded = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
    expected = tiny.mean_loss(
        model, [dict.fromkeys(["input_ids", "labels"], [*ids, 1]) for ids in encoded]
    )
    loss = tiny.evaluate(tmp_path, data, "--implementation=native")
    assert loss == pytest.approx(expected.item(), abs=1e-5)
