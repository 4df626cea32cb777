"""Processes, waiting and HTTP on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request

PATIENCE = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch_json(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=PATIENCE) as response:
        return json.load(response)


def wait_for(look):
    """Returns the first true result of `look`, which may fail while a server is starting."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if found := look():
                return found
        except OSError as error:
            found = error
        assert time.monotonic() < deadline, f"gave up waiting; the last look gave {found!r}"
        time.sleep(0.3)


@contextlib.contextmanager
def running(command, log, environment=None):
    """Runs a command in a process group that ends with the block."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
