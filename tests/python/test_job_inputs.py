"""Job files, mixtures of data and schedules, as `zerod train` takes them."""

import json
import math

import datasets
import pyarrow.feather
import pytest
import tiny_models as tiny
from commands import ZEROD, call, metrics, summary


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A row of short.jsonl has 2 tokens, and one of long.jsonl 100."""
    monkeypatch.chdir(tmp_path)
    tiny.save_model("llama", tmp_path / "m")
    tiny.write_rows(tmp_path / "short.jsonl", [{"input_ids": [5, 5 + i]} for i in range(20)])
    tiny.write_rows(tmp_path / "long.jsonl", [{"input_ids": [5 + i] * 100} for i in range(60)])


def train(out, *flags, **options):
    return call(ZEROD, "train", "--model=m", "--out", out, *flags, **options)


def column(out, key):
    return [line[key] for line in metrics(out)]


def test_each_step_has_each_sources_share(tmp_path):
    both = "--data=short.jsonl", "--data=long.jsonl"
    train(out := tmp_path / "weighted", *both, "--data-weights=0.75,0.25", "--epochs=1.5")
    assert column(out, "tokens") == [6 * 2 + 2 * 100] * 15
    assert (
        "other --data-weights"
        in train(out, *both, "--data-weights=1,1", "--epochs=2", status=2).stderr
    )
    train(out := tmp_path / "joined", *both)
    assert sum(column(out, "tokens")) == 20 * 2 + 60 * 100
    done = train(out := tmp_path / "held", *both, "--eval-fraction=0.1")
    assert sum(column(out, "tokens")) == 18 * 2 + 54 * 100
    assert "long.jsonl: 6 examples" in done.stdout


def test_arrow_gives_the_rows_that_json_does(tmp_path):
    rows = [tiny.chat(f"question {i}", f"answer {i}") | {"id": i} for i in range(30)]
    tiny.write_rows(tmp_path / "chats.jsonl", rows)
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"id": 0})  # It leaves a cache there.
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk("splits")
    pyarrow.feather.write_feather(table.data.table, "chats.feather")
    found = set()
    for name in "chats.jsonl", "saved", "splits", "chats.feather":
        train(out := tmp_path / "runs" / name, "--data", name, "--steps=1")
        found.add(json.loads((out / "job.json").read_text())["recorded"]["data"])
    assert len(found) == 1
    shard = tmp_path / "saved" / "data-00001-of-00002.arrow"
    shard.write_bytes(shard.read_bytes()[:-100])
    assert shard.name in train("cut", "--data=saved", status=2).stderr


@pytest.mark.parametrize(
    ("name", "fall"),
    [
        ("linear", lambda k: 1 - k / 16),
        ("cosine", lambda k: (1 + math.cos(math.pi * k / 16)) / 2),
        ("constant", lambda k: 1),
        ("wsd", lambda k: min(1, (16 - k) / 2)),
    ],
)
def test_schedules_by_name(name, fall, tmp_path):
    train(
        tmp_path,
        "--data=short.jsonl",
        "--steps=20",
        "--lr=0.01",
        "--warmup-ratio=0.2",
        "--schedule",
        name,
    )
    expected = [0.25, 0.5, 0.75, 1, *map(fall, range(16))]
    assert column(tmp_path, "lr") == pytest.approx([0.01 * factor for factor in expected])
    assert min(expected) > 0


def test_job_json_repeats_a_run_from_anywhere(tmp_path):
    (tmp_path / "job.yaml").write_text("""
# Flags win.
model: m
data: [short.jsonl, long.jsonl]
data-weights: [2, 1]
out: ignored
epochs: 7
lr: 1e-2
lora_rank: 2
lora_targets: [q_proj, up_proj]
no_shuffle: false
keep_best: yes
eval_fraction: 0.1
set: {optimizer.params.eps: 1.0e-6}
config:
  optimizer: {type: AdamW, params: {betas: [0.8, 0.9]}}
  zero_optimization: {stage: 3}
""")
    first, again = tmp_path / "first", tmp_path / "again"
    call(ZEROD, "train", "--job=job.yaml", "--out=first", "--steps=6", "--schedule=cosine")
    record = json.loads((first / "job.json").read_text())
    assert record["data"] == [str(tmp_path / name) for name in ("short.jsonl", "long.jsonl")]
    settings = record["config"]["optimizer"]["params"]
    assert [settings[key] for key in ("betas", "eps", "lr")] == [[0.8, 0.9], 1e-6, 0.01]
    done = call(ZEROD, "train", "--job", first / "job.json", "--out", again, cwd="/")
    assert "is not that of" not in done.stderr
    assert column(again, "loss") == column(first, "loss")
    assert summary(again)["weights_hash"] == summary(first)["weights_hash"]
    assert "already finished" in call(ZEROD, "train", "--job", first / "job.json").stdout
    assert (
        json.loads(call(ZEROD, "plan", "--job", first / "job.json", "--json").stdout)["steps"] == 6
    )

    tiny.write_rows(tmp_path / "short.jsonl", [{"input_ids": [5, 6]}] * 20)
    changed = call(ZEROD, "train", "--job", first / "job.json", "--out=changed")
    assert "the data is not that of the run which --job records" in changed.stderr


def test_a_job_json_of_the_users_own_is_not_lost(tmp_path):
    text = json.dumps({"model": "m", "data": "short.jsonl", "out": ".", "steps": 1}, indent="\t")
    (tmp_path / "job.json").write_text(text)
    call(ZEROD, "train", "--job=job.json")
    assert (tmp_path / "job.json.old").read_text() == text
