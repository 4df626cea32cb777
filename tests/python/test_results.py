"""Evaluation, and which weights a job ends with."""

import math
import shutil
import signal
import subprocess

import pytest
import tiny_models as tiny
from commands import ZEROD, call, metrics, running, signal_a_rank, summary, wait_until

STEPS, EVERY = 400, 5


@pytest.fixture
def command(tmp_path):
    """It first learns which tokens occur, and then its few rows by heart."""
    tiny.save_model("llama", tmp_path / "m")
    rows = [{"input_ids": [4 + i % 16 for i in row["input_ids"]]} for row in tiny.ragged_rows(16)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows[:8])
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", rows[8:])
    flags = f"--steps={STEPS}", f"--eval-every={EVERY}", "--lr=5e-3", "--checkpoint-every=20"
    flags += "--eval-data", held_out, "--reproducible", "--schedule=constant"
    return lambda out, *more: tiny.train_command(tmp_path / "m", data, out, *flags, *more)


def evaluations(out):
    return {line["step"]: line["eval_loss"] for line in metrics(out) if "eval_loss" in line}


@pytest.mark.parametrize(
    "flags", [[], ["--lora-rank=8", "--lora-targets=all-linear", "--lora-modules-to-save=lm_head"]]
)
def test_an_overfitting_run_ends_with_its_best_model(command, flags, tmp_path):
    plain, out = tmp_path / "plain", tmp_path / "out"
    call(*command(plain, "--keep-best", *flags))
    losses = evaluations(plain)
    assert list(losses) == list(range(EVERY, STEPS + 1, EVERY))
    best = min(losses, key=losses.get)
    assert losses[STEPS] > losses[best] + 0.5
    assert (summary(plain)["best_step"], summary(plain)["eval_loss"]) == (best, losses[best])
    assert tiny.evaluate(plain / "model", tmp_path / "held_out.jsonl") == pytest.approx(
        losses[best], abs=1e-5
    )
    assert [folder.name for folder in (plain / "best").iterdir()] == [f"step-{best}"]

    # First the whole command dies, before the best step, and then a rank, after it.
    replicas = f"--replicate-every={3 * EVERY + 1 if flags else 'off'}"
    words = command(out, "--keep-best", "--stage=3", replicas, *flags)
    with subprocess.Popen(list(map(str, words))) as process:
        wait_until(lambda: len(metrics(out)) >= best - EVERY)
        process.kill()
    with running(*words):
        wait_until(lambda: len(metrics(out)) > STEPS // 2)
        signal_a_rank(out, signal.SIGKILL)
    assert summary(out)["recoveries"] >= 1
    assert evaluations(out) == losses
    for key in "best_step", "weights_hash":
        assert summary(out)[key] == summary(plain)[key]


def test_patience_stops_it_and_more_patience_goes_on(command, tmp_path):
    out = tmp_path / "out"
    assert "Stopped early" in call(*command(out, "--patience=3")).stdout
    first = summary(out)
    assert first["steps"] == first["best_step"] + 3 * EVERY == len(metrics(out))
    assert "already finished" in call(*command(out, "--patience=3")).stdout
    assert "Resuming after" in call(*command(out, "--patience=12")).stdout
    losses = evaluations(out)
    assert (
        summary(out)["best_step"] == min(losses, key=losses.get) == len(metrics(out)) - 12 * EVERY
    )


def test_a_longer_run_still_knows_the_best_of_the_shorter(command, tmp_path):
    out = tmp_path / "out"
    words = [word for word in command(out, "--keep-best") if word != f"--steps={STEPS}"]
    call(*[word for word in words if word != "--keep-best"], "--steps=1")
    shutil.copytree(out / "checkpoints" / "step-1", out / "best" / "step-1")  # The user's own.
    call(*words, "--steps=150")
    assert (out / "best" / "step-1").exists()
    first = summary(out)
    call(*words, "--steps=160")
    assert summary(out)["weights_hash"] == first["weights_hash"]
    (out / "best").rename(tmp_path / "gone")
    assert "those in best/ are gone" in call(*words, "--steps=170").stderr
    assert summary(out)["best_step"] >= 160


def test_eval_gives_the_loss_of_transformers_and_leaves_nothing(tmp_path, monkeypatch):
    model, rows = tiny.save_model("llama", tmp_path / "m"), tiny.ragged_rows(7)
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    loss = tiny.mean_loss(model, rows).item()
    assert tiny.evaluate(tmp_path / "m", data, "--stage=3") == pytest.approx(loss, abs=1e-5)
    shown = call(
        ZEROD, "eval", "--model", tmp_path / "m", "--data", data, "--precision=fp32"
    ).stdout
    assert shown == f"eval_loss {loss:.4f}\nperplexity {math.exp(loss):.2f}\n"
    assert not list(scratch.iterdir())


def test_a_lora_checkpoint_has_no_base_and_refuses_another(command, tmp_path):
    out = tmp_path / "out"
    words = [
        word for word in command(out, "--lora-rank=2", "--no-merge") if word != f"--steps={STEPS}"
    ]
    call(*words, "--steps=2")
    manifest = (out / "checkpoints" / "step-2" / "manifest.json").read_text()
    assert "q_proj.lora_A" in manifest
    assert "q_proj.weight" not in manifest
    assert not (out / "model").exists()
    assert "already finished. The adapter is in" in call(*words, "--steps=2").stdout
    tiny.save_model("llama", tmp_path / "m", seed=1)
    assert "has changed" in call(*words, "--steps=3", status=2).stderr
    refused = call(ZEROD, "export", out, "--out", tmp_path / "merged", status=2)
    assert "base model is no longer in" in refused.stderr
