"""Sends a run's metrics.jsonl to Weights & Biases and MLflow. job/output/trackers.h starts it.

    python -m zerod.trackers OUT LIFELINE

It follows the file until the descriptor LIFELINE ends. A tracker gets only steps after the last one
that it has, so none comes twice. Lines on standard output are for the user.
"""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TextIO

Line = dict[str, Any]

_NAMES = {  # The Trainer's, where it has one.
    "step": "train/global_step",
    "loss": "train/loss",
    "lr": "train/learning_rate",
    "grad_norm": "train/grad_norm",
    "loss_scale": "train/loss_scale",
    "tokens": "train/tokens",
    "seconds": "train/seconds",
    "eval_loss": "eval/loss",
}
_BATCH = 100  # Steps. MLflow takes 1000 values at a time.
_PAUSE = 1  # Seconds, like the next two.
_LONGEST_PAUSE = 60
_LAST_TRY = 45


def _metrics(line: Line) -> dict[str, float]:
    return {name: line[key] for key, name in _NAMES.items() if line.get(key) is not None}


class _Tracker(Protocol):
    last_step: int

    def send(self, lines: list[Line]) -> None: ...
    def close(self) -> None: ...


class _WeightsAndBiases:
    def __init__(self, out: Path, config: dict[str, Any], note: Callable[[str], None]) -> None:
        import wandb

        state, own = out / "state" / "trackers", config["wandb"]
        self._mark = state / "wandb-step"
        self.last_step = int(self._mark.read_text() or 0) if self._mark.exists() else 0
        self._run = wandb.init(
            id=_run_id(out),
            resume="allow",
            name=os.environ.get("WANDB_NAME", out.name),
            project=own.get("project"),
            group=own.get("group"),
            entity=own.get("team"),
            dir=os.environ.get("WANDB_DIR", out),
            config=config,
            settings=wandb.Settings(console="off", init_timeout=30, x_disable_meta=True),
        )
        note(f"Weights & Biases: {self._run.url or Path(self._run.dir).parent}")

    def send(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log(_metrics(line), step=line["step"], commit=True)
        self._mark.write_text(str(lines[-1]["step"]))

    def close(self) -> None:
        self._run.finish()


class _MLflow:
    def __init__(self, out: Path, config: dict[str, Any], note: Callable[[str], None]) -> None:
        import mlflow

        own = config["mlflow"]
        self._client = client = mlflow.MlflowClient(own.get("tracking_uri"))
        name = own.get("experiment_name") or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        # The server says what it has, since a request that failed may still have arrived.
        runs = client.search_runs([experiment], f"tags.zerod_run = '{_run_id(out)}'")
        tags, run_name = {"zerod_run": _run_id(out)}, own.get("run_name") or out.name
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=run_name)
        self._id = run.info.run_id
        self.last_step = int(run.data.metrics.get(_NAMES["step"], 0))
        if not run.data.params:
            params = [mlflow.entities.Param(key, value) for key, value in _flatten(config).items()]
            client.log_batch(self._id, params=params[:100])
        client.update_run(self._id, "RUNNING")
        note(f"MLflow: run {self._id} of the experiment {name}")

    def send(self, lines: list[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(name, value, now, line["step"])
            for line in lines
            for name, value in _metrics(line).items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self) -> None:
        self._client.set_terminated(self._id)


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in section.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {prefix + key: str(value)}
        )
    return flat


def _run_id(out: Path) -> str:
    return (out / "state" / "trackers" / "id").read_text()


class _Metrics:
    """Reads a file that a rollback may shorten or replace at any time."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self._path, self._settings = path, settings
        self._offset, self._passed = 0, b""  # The line before the offset.

    def _awaits_evaluation(self, line: Line) -> bool:
        step, every = line["step"], self._settings["eval_every"]
        is_due = step == self._settings["steps"] or (every > 0 and step % every == 0)
        return bool(self._settings["evaluates"] and is_due and "eval_loss" not in line)

    def after(self, step: int) -> list[Line]:
        lines: list[Line] = []
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._passed))
            if file.read(len(self._passed)) != self._passed:
                self._offset, self._passed = file.seek(0), b""
            while len(lines) <= _BATCH and (text := file.readline()).endswith(b"\n"):
                line = json.loads(text)
                if line["step"] > step:
                    lines.append(line)
                elif not lines:
                    self._offset, self._passed = self._offset + len(text), text
        return lines[:-1] if lines and self._awaits_evaluation(lines[-1]) else lines


class _Sender(threading.Thread):
    def __init__(
        self,
        title: str,
        connect: Callable[[], _Tracker],
        metrics: _Metrics,
        ended: threading.Event,
        note: Callable[[str], None],
    ) -> None:
        super().__init__(daemon=True)
        self._title, self._connect, self._metrics = title, connect, metrics
        self._ended, self._note = ended, note
        self._is_done = False

    def run(self) -> None:
        pause = _PAUSE
        while not self._is_done:
            is_last_try = self._ended.is_set()
            try:
                self._follow(self._connect())
            except Exception as error:
                if pause == _PAUSE:
                    cause = " ".join(str(error).split())[:300]
                    self._note(f"warning: {self._title} gets no metrics for now: {cause}")
                if is_last_try:
                    return
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._ended.wait(pause)

    def _follow(self, tracker: _Tracker) -> None:
        while True:
            has_ended = self._ended.is_set()
            if lines := self._metrics.after(tracker.last_step):
                tracker.send(lines)
                tracker.last_step = lines[-1]["step"]
            elif has_ended:
                break
            else:
                self._ended.wait(_PAUSE)
        tracker.close()
        self._is_done = True

    def finish(self, deadline: float) -> None:
        self.join(max(deadline - time.monotonic(), 0))
        if not self._is_done:
            self._note(f"warning: {self._title} may lack steps. The same command sends them later")


def _serve(out: Path, lifeline: int, notes: TextIO) -> None:
    def note(text: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            print(text, file=notes, flush=True)

    state = out / "state" / "trackers"
    fcntl.flock(os.open(state, os.O_RDONLY), fcntl.LOCK_EX)  # The one before may still be sending.
    if not (state / "id").exists() or not _run_id(out):
        (state / "id").write_text(uuid.uuid4().hex[:16])
    settings = json.loads((state / "settings.json").read_text())
    config, ended = settings["config"], threading.Event()
    kinds: dict[str, tuple[str, Callable[[], _Tracker]]] = {
        "wandb": ("Weights & Biases", lambda: _WeightsAndBiases(out, config, note)),
        "mlflow": ("MLflow", lambda: _MLflow(out, config, note)),
    }
    senders = [
        _Sender(title, connect, _Metrics(out / "metrics.jsonl", settings), ended, note)
        for key, (title, connect) in kinds.items()
        if (config.get(key) or {}).get("enabled") is True
    ]
    for sender in senders:
        sender.start()
    os.read(lifeline, 1)
    ended.set()
    deadline = time.monotonic() + _LAST_TRY
    for sender in senders:
        sender.finish(deadline)


def main() -> None:
    notes = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The clients print, and so do their children.
    for name, value in {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        os.environ.setdefault(name, value)
    out = Path(sys.argv[1])
    if os.environ.get("ZEROD_PYTHON_PATHS", "").strip(":"):  # A worker confines it to its roots.
        for name in "TMPDIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
            os.environ[name] = tempfile.tempdir = str(out / "state" / "trackers")
    _serve(out, int(sys.argv[2]), notes)
    os._exit(0)  # A client that is stuck would wait at exit too.


if __name__ == "__main__":
    main()
