"""Metrics in Weights & Biases and MLflow, as their own clients read them back."""

import json
import os
import signal
import socket
import subprocess

import pytest
import tiny_models as tiny
from commands import call, metrics, running, signal_a_rank, summary, wait_until

STEPS, EVERY = 600, 50
STEP = "train/global_step"
QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


@pytest.fixture
def command(tmp_path, monkeypatch):
    for name, value in (QUIET | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    tiny.save_model("llama", tmp_path / "m")
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.ragged_rows(40))
    flags = (
        f"--steps={STEPS}",
        f"--eval-every={EVERY}",
        "--eval-fraction=0.2",
        "--checkpoint-every=100",
    )
    return tiny.train_command(tmp_path / "m", data, tmp_path / "out", *flags)


def train_with_a_rollback(command, out, last_sent):
    """It goes back to before a step that the tracker has."""
    with running(*command):
        wait_until(lambda: len(metrics(out)) > 120)
        signal_a_rank(out, signal.SIGSTOP)
        wait_until(lambda: last_sent() == len(metrics(out)))
        signal_a_rank(out, signal.SIGKILL)
    assert summary(out)["recoveries"] == 1


def logged(out, key):
    return [(line["step"], line[key]) for line in metrics(out) if key in line]


def test_offline_weights_and_biases_has_each_step_once(command, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    out = tmp_path / "out"
    mark = out / "state" / "trackers" / "wandb-step"
    command += ["--lease=600", "--set=wandb.enabled=true"]
    train_with_a_rollback(command, out, lambda: mark.exists() and int(mark.read_text() or 0))
    (file,) = out.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in read_log(file)]
    history = [
        {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    for name, key in ("train/loss", "loss"), ("eval/loss", "eval_loss"):
        assert [(row["_step"], row[name]) for row in history if name in row] == logged(out, key)
    assert len(logged(out, "loss")) == STEPS
    assert len(logged(out, "eval_loss")) == STEPS // EVERY


@pytest.mark.slow
def test_a_scripts_config_may_ask_for_it_too(command, tmp_path):
    (script := tmp_path / "script.py").write_text("""
import deepspeed, torch
config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}, "wandb": {"enabled": True}}
engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)
for _ in range(3):
    engine.backward(engine(torch.ones(1, 2)).sum())
    engine.step()
""")
    call(command[0], "run", "--workers=1", "--out", tmp_path / "out", script)
    assert (tmp_path / "out" / "state" / "trackers" / "wandb-step").read_text() == "3"


def read_log(path):
    """The records of a .wandb file: LevelDB's log format, after a header of 7 bytes."""
    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + 7 : (at := at + 7 + size)]
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield record
            record = b""


@pytest.mark.skipif("MLFLOW_SERVER" not in os.environ, reason="`tests/run trackers` runs it")
def test_an_mlflow_server_has_each_step_once(command, tmp_path):
    import mlflow

    out = tmp_path / "out"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    command += ["--lease=600", "--set=mlflow.enabled=true", f"--set=mlflow.tracking_uri={uri}"]
    late = [tmp_path / "late" if word == out else word for word in command]
    assert "MLflow may lack steps" in call(*late).stderr

    store = f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"
    words = (
        os.environ["MLFLOW_SERVER"],
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        store,
    )
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(words, cwd=tmp_path, env=env, start_new_session=True) as server:
        try:
            wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            client = mlflow.MlflowClient(uri)
            train_with_a_rollback(
                command,
                out,
                lambda: sum(r.data.metrics.get(STEP, 0) for r in client.search_runs(["0"])),
            )
            call(*late)
            runs = client.search_runs(["0"])
            assert sorted(run.info.run_name for run in runs) == ["late", "out"]
            for run in runs:
                assert run.info.status == "FINISHED"
                for name, key in ("train/loss", "loss"), ("eval/loss", "eval_loss"):
                    history = client.get_metric_history(run.info.run_id, name)
                    assert sorted((m.step, m.value) for m in history) == logged(out, key)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
