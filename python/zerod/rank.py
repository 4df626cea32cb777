"""One rank of a script's job. A worker starts it, and it gives the script what torchrun would."""

import argparse
import ctypes
import os
import signal
import socket
import sys
import tempfile
from typing import Any

import torch.distributed as dist

from zerod import _C, failures, process, run


def _serve_store(address: str) -> int:
    """Returns the port of a store for torch.distributed, which lasts as long as the process."""
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    port: int = listener.getsockname()[1]
    store = dist.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
    return port


def _launcher_variables(job: _C.ScriptRank, address: str) -> dict[str, object]:
    host = socket.gethostname()
    job.set(f"script/{job.rank}", f"{host} {os.environ.get('CUDA_VISIBLE_DEVICES', '')}")
    if job.rank == 0:
        job.set("script/store", f"{address} {_serve_store(address)}")
    places = [job.get(f"script/{rank}").split(" ") for rank in range(job.size)]
    hosts = list(dict.fromkeys(name for name, _ in places))
    gpus = [gpu for name, gpu in places if name == host]
    master, port = job.get("script/store").split(" ")
    return {
        "RANK": job.rank,
        "WORLD_SIZE": job.size,
        "LOCAL_RANK": [name for name, _ in places[: job.rank]].count(host),
        "LOCAL_WORLD_SIZE": len(gpus),
        "LOCAL_SIZE": len(gpus),
        "GROUP_RANK": hosts.index(host),
        "NODE_RANK": hosts.index(host),
        "MASTER_ADDR": master,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": job.generation - 1,
        # A worker shows its rank one GPU, and scripts choose theirs by LOCAL_RANK.
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus)),
    }


def _offer_local_rank() -> None:
    """DeepSpeed's launcher adds --local_rank, and torchrun does not. A parser may know it."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_with_it(
        parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None
    ) -> Any:
        words = sys.argv[1:] if args is None else list(args)
        flags = [
            flag
            for flag in ("--local_rank", "--local-rank")
            if flag in parser._option_string_actions
        ]
        if flags and words == sys.argv[1:]:
            words = [f"{flags[0]}={process.local_rank()}", *words]
        return parse(parser, words, namespace)

    setattr(argparse.ArgumentParser, "parse_known_args", parse_with_it)  # noqa: B010


def _prepare(job: _C.ScriptRank) -> list[str]:
    args, directory, no_local_rank = job.script
    process.coordinator, process.address = job.coordinator, job.choose_address()
    os.environ.update(
        {name: str(value) for name, value in _launcher_variables(job, process.address).items()}
    )
    if "ZEROD_CONFINED" in os.environ:
        scratch = job.out_dir / "state" / "tmp"
        scratch.mkdir(exist_ok=True)
        # By a short path, since a DataLoader has a socket there, and hangs if that is too long.
        short = f"/proc/{os.getpid()}/fd/{os.open(scratch, os.O_PATH)}"
        os.environ["TMPDIR"] = tempfile.tempdir = short
    if descriptors := os.environ.pop(_C.SCRIPT_OUTPUT_VARIABLE, None):
        process.log = os.fdopen(os.dup(2), "w")
        for own, given in enumerate(descriptors.split(","), 1):
            os.dup2(int(given), own)
            os.close(int(given))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Children inherit its being ignored, and a DataLoader ends its own with it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not no_local_rank:
        _offer_local_rank()
    os.chdir(directory)
    return [os.fsdecode(word) for word in args]


def main() -> None:
    process.confine()
    job, pid = _C.ScriptRank.join(), os.getpid()
    try:
        run.run(_prepare(job))
    except BaseException as error:
        if os.getpid() != pid:
            raise
        if not isinstance(error, SystemExit):
            _fail(job, *failures.describe(error, error.__traceback__))
        elif isinstance(error.code, int) and error.code != 0:
            _fail(job, f"the script exited with status {error.code}", lost_peer=False)
        elif error.code not in (0, None):
            _fail(job, str(error.code), lost_peer=False)
    job.finish_at_exit()


def _fail(job: _C.ScriptRank, message: str, lost_peer: bool) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    # The coordinator has the first cause shown. The rest is for this rank's log.
    os.dup2((process.log or sys.stderr).fileno(), 2)
    job.fail(message, lost_peer)
    os._exit(1)


if __name__ == "__main__":
    main()
