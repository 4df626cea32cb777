"""The `zerod` command, and what its jobs write."""

import contextlib
import json
import os
import pathlib
import re
import subprocess
import time

ZEROD = str(pathlib.Path(os.environ["ZEROD_BIN_DIR"]) / "zerod")
SCRIPTS = pathlib.Path(__file__).parent / "scripts"


def call(*words, status=0, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def metrics(out):
    path = out / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def access(out):
    """The variables by which to reach the coordinator of a job on this machine."""
    file = out / "state" / "coordinator.env"
    wait_until(file.exists)
    return dict(
        line.removeprefix("export ").split("=", 1) for line in file.read_text().splitlines()
    )


def signal_a_rank(out, number):
    log = (out / "logs" / "worker-1.log").read_text()
    os.kill(int(re.findall(r"is process (\d+)", log)[-1]), number)


@contextlib.contextmanager
def running(*words, **options):
    """A command that must succeed."""
    with subprocess.Popen(list(map(str, words)), **options) as process:
        try:
            yield process
            assert process.wait(600) == 0
        finally:
            process.kill()


@contextlib.contextmanager
def in_background(*words, **options):
    """A command that is killed at the end."""
    process = subprocess.Popen(list(map(str, words)), text=True, stdout=subprocess.PIPE, **options)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()
