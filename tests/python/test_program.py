"""zerod.Program under `zerod train`, steered by zerod.Client."""

import os
import re
import signal
import subprocess
import sys

import pytest
from commands import SCRIPTS, ZEROD, access, call, metrics, summary, wait_until

import zerod

STEPS = 200


def command(out, workers, stage, model="net"):
    flags = {
        "rank-program": SCRIPTS / "program.py",
        "model": model,
        "data": "rows",
        "eval-data": "rows",
        "out": out,
        "workers": workers,
        "stage": stage,
        "steps": STEPS,
        "batch-size": 8,
        "micro-batch-size": 2,
        "precision": "fp32",
        "lr": 0.02,
        "replicate-every": 1,
        "set": "zero_optimization.stage3_param_persistence_threshold=0",
    }
    return [
        ZEROD,
        "train",
        "--reproducible",
        *(f"--{name}={value}" for name, value in flags.items()),
    ]


def test_it_keeps_its_bits_and_its_steps_through_a_kill_and_a_resize(tmp_path, monkeypatch):
    plain, out, gate = tmp_path / "plain", tmp_path / "out", tmp_path / "gate"
    call(*command(plain, 1, 0))
    assert summary(plain)["eval_loss"] < metrics(plain)[0]["loss"]

    gate.touch()
    with subprocess.Popen(command(out, 2, 3), env=os.environ | {"GATE": str(gate)}) as process:
        try:
            for name, value in access(out).items():
                monkeypatch.setenv(name, value)
            client = zerod.Client()
            wait_until(lambda: len(metrics(out)) == 3)
            (pid,) = re.findall(r"is process (\d+)", (out / "logs" / "worker-1.log").read_text())
            os.kill(int(pid), signal.SIGKILL)
            wait_until(lambda: client.job("1")["status"]["recoveries"] == 1)
            assert client.resize("1", 3)["wanted_workers"] == 3
            wait_until(lambda: len(client.job("1")["status"]["members"]) == 3)
            with pytest.raises(zerod.CallError, match="7") as error:
                client.job("7")
            assert error.value.code == "NOT_FOUND"
            assert [job["spec"]["registered_model"] for job in client.jobs()] == ["net"]
            news = client.watch("1")
            steps = next(news)["steps"]
            gate.unlink()
            assert client.parameter("1", "2.weight").shape == (1, 8)
            steps += [step for more in news for step in more["steps"]]
            assert process.wait(300) == 0
        finally:
            process.kill()
    assert steps[-1]["decision"]["next"]["step"] == STEPS
    assert {line["workers"] for line in metrics(out)} == {2, 3}
    assert [line["loss"] for line in metrics(out)] == [line["loss"] for line in metrics(plain)]
    assert summary(out)["repeated_steps"] <= 1
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step-{STEPS}"]
    for key in "weights_hash", "eval_loss":
        assert summary(out)[key] == summary(plain)[key]


@pytest.mark.slow
def test_its_exception_fails_the_job_at_once(tmp_path):
    errors = call(*command(tmp_path, 2, 2, "broken"), status=2).stderr
    assert errors.count("KeyError: 'y'") == 1
    assert "Rolling back" not in errors


def test_outside_a_job_it_says_how_to_run_it():
    assert (
        "zerod train --rank-program"
        in call(sys.executable, SCRIPTS / "program.py", status=1).stderr
    )
