"""The coordinator's control calls. proto/zerod/v1/ describes them, and the dicts they return."""

import json
import os
import queue
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from zerod import _C
from zerod import config as configs

Message = dict[str, Any]
Path = str | os.PathLike[str]


class CallError(_C.Error):
    """`code` is gRPC's, such as "NOT_FOUND"."""

    def __init__(self, code: str, message: bytes) -> None:
        super().__init__(message.decode(errors="replace"))
        self.code = code


class Client:
    """By default its address and credentials come from the variables that `zerod status` reads."""

    def __init__(self, coordinator: str | None = None, credentials: Path = "") -> None:
        address = coordinator or os.environ.get("ZEROD_COORDINATOR")
        if not address:
            raise _C.UsageError("give the coordinator's HOST:PORT, or set ZEROD_COORDINATOR")
        self._endpoint = address, os.fspath(credentials)
        self._native = native = _C.Client(*self._endpoint)
        # Each of these takes a job's id, and returns its status or what its name says.
        self.job, self.checkpoints = native.get, native.list_checkpoints
        self.save, self.cancel = native.save, native.cancel
        self.pause, self.resume = native.pause, native.resume
        self.set_learning_rate = native.set_learning_rate
        self.delete_checkpoint, self.read_file = native.delete_checkpoint, native.read_file
        self.workers, self.drain = native.list_workers, native.drain

    def submit(
        self,
        model: Path,
        data: Path,
        out: Path,
        *,
        config: configs.Source | None = None,
        flags: Sequence[str] = (),
        workers: int = 1,
        min_workers: int = 0,
        from_checkpoint: Path = "",
        device: str = "",
        name: str = "",
        priority: int = 0,
    ) -> str:
        """Returns the job's id. Paths are absolute, and `flags` are those of `zerod train`."""
        text = "" if config is None else json.dumps(configs.read(config))
        return self._submit(
            name,
            priority,
            model=model,
            data=data,
            out_dir=out,
            config_json=text,
            flags=list(flags),
            max_workers=workers,
            min_workers=min_workers,
            from_checkpoint=from_checkpoint,
            device=device,
        )

    def submit_script(
        self,
        args: Sequence[Path],
        out: Path,
        *,
        workers: int = 1,
        directory: Path = ".",
        device: str = "",
        name: str = "",
        priority: int = 0,
    ) -> str:
        """`args` are a script and its arguments. Returns the job's id."""
        script = {"args": list(args), "directory": os.path.abspath(directory)}
        return self._submit(
            name, priority, script=script, out_dir=out, max_workers=workers, device=device
        )

    def _submit(self, name: str, priority: int, **request: object) -> str:
        text = json.dumps(
            {"name": name, "priority": priority, "request": request}, default=os.fspath
        )
        job = self._native.submit(text)
        if obstacle := job["status"]["obstacle"]:
            warnings.warn(f"job {job['id']} is queued, but {obstacle}", stacklevel=3)
        return str(job["id"])

    def jobs(
        self, only_active: bool = False, limit: int = 1000, *, state: str = "", owner: str = ""
    ) -> list[Message]:
        """Newest first. `state` is a word such as "running"."""
        wanted = f"JOB_STATE_{state.upper() or 'UNSPECIFIED'}"
        request = json.dumps({"only_active": only_active, "state": wanted, "owner": owner})
        return self._native.list_jobs(request, limit)

    def delete(self, job: str, files: bool = False) -> None:
        self._native.delete(job, files)

    def resize(self, job: str, workers: int, min_workers: int = 0) -> Message:
        return self._native.resize(job, workers, min_workers)

    def watch(self, job: str) -> Iterator[Message]:
        """Yields the job's "steps", "events" and "status" from its start, and until its end."""
        # On a thread, since Ctrl-C would not end a call in C++.
        own, news = _C.Client(*self._endpoint), queue.SimpleQueue[Message | CallError | None]()

        def follow() -> None:
            try:
                own.watch(job, news.put)
                news.put(None)
            except CallError as error:
                news.put(error)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            while (item := news.get()) is not None:
                if isinstance(item, CallError):
                    raise item
                yield item
        finally:
            own.interrupt()
            thread.join()

    def wait(self, job: str) -> Message:
        """Returns the job's final status, which may be a failure."""
        for _ in self.watch(job):
            pass
        status: Message = self.job(job)["status"]
        return status

    def export(self, job: str, tag: str = "", out: Path = "") -> str:
        """Returns the Hugging Face folder, as the workers see it."""
        request = json.dumps({"job_id": job, "tag": tag, "out_dir": os.fspath(out)})
        return str(self._native.export_checkpoint(request)["out_dir"])

    def log(self, job: str, rank: int = 0) -> str:
        request = json.dumps({"job_id": job, "rank": rank})
        return self._native.read_log(request).decode(errors="replace")

    def files(self, job: str, path: str = "") -> list[Message]:
        return self._native.list_files(job, path)

    def parameter(self, job: str, name: str) -> torch.Tensor:
        """Of a running job, as of its next step."""
        tensor, values = self._native.get_parameter(job, name)
        return torch.frombuffer(bytearray(values), dtype=torch.float32).view(tensor["shape"])
