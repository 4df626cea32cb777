"""`zerod run`, and `zerod submit SCRIPT`."""

import contextlib
import json
import signal
import sys
import urllib.request

import pytest
from commands import SCRIPTS, ZEROD, access, call, in_background, metrics, summary, wait_until

import zerod

SCRIPT = SCRIPTS / "resuming.py"


def command(out):
    return [ZEROD, "run", "--workers", "2", "--out", str(out), str(SCRIPT), str(out)]


def curve(out):
    return [(line["step"], line["loss"], line["lr"]) for line in metrics(out)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    return out, call(*command(out)).stdout


def test_the_coordinator_has_the_scripts_steps(undisturbed):
    out, _ = undisturbed
    losses = [map(float, (out / f"losses-{rank}").read_text().split()) for rank in range(2)]
    expected = [
        (i + 1, (a + b) / 2, 0.1 / 2**i) for i, (a, b) in enumerate(zip(*losses, strict=True))
    ]
    assert len(expected) == summary(out)["steps"] == 6
    assert curve(out) == expected


def test_after_a_lost_process_the_script_resumes_from_its_own_checkpoint(undisturbed, tmp_path):
    (tmp_path / "at-4").write_text("die")
    done = call(*command(tmp_path))
    assert "signal 9" in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout.splitlines()[-1] == undisturbed[1].splitlines()[-1]
    assert curve(tmp_path) == curve(undisturbed[0])
    assert summary(tmp_path)["recoveries"] == 1


@pytest.mark.parametrize(
    ("what", "words"),
    [
        ("raise", "ValueError: a bad batch"),
        pytest.param("exit", "exited with status 3", marks=pytest.mark.slow),
    ],
)
def test_an_exception_is_shown_once_and_fails_the_job(what, words, tmp_path):
    (tmp_path / "at-2").write_text(what)
    errors = call(*command(tmp_path), status=1).stderr
    assert errors.count(words) == 1
    assert errors.count("Traceback") == (what == "raise")
    assert "rank 1" in errors
    assert "runpy" not in errors
    assert len(metrics(tmp_path)) == 1


def test_a_running_script_can_be_watched_and_stopped_but_not_steered(tmp_path, monkeypatch):
    (tmp_path / "at-3").write_text("wait")
    with in_background(*command(tmp_path)) as process:
        for name, value in access(tmp_path).items():
            monkeypatch.setenv(name, value)
        wait_until(lambda: len(metrics(tmp_path)) == 2)
        status = json.loads(call(ZEROD, "status", "1", "--json").stdout)
        assert (status["state"], status["step"], status["steps"], status["lr"]) == (
            "running",
            2,
            None,
            0.05,
        )
        assert "step 2" in call(ZEROD, "status", "1").stdout

        page = (tmp_path / "state" / "page.html").read_text().partition("url=")[2].partition("#")[0]
        token = (tmp_path / "state" / "viewer.token").read_text().strip()
        request = urllib.request.Request(
            f"{page}metrics", headers={"Authorization": f"Bearer {token}"}
        )
        assert 'zerod_job_step{job_id="1"} 2' in urllib.request.urlopen(request).read().decode()

        for words in ["pause", "1"], ["save", "1"], ["resize", "1", "3"], ["set", "1", "lr=1"]:
            assert "zerod.Program" in call(ZEROD, *words, status=2).stderr
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["--num_nodes", "2", SCRIPT], "use `zerod submit`"),
        (["--hostfile", "hosts", SCRIPT], "use `zerod submit`"),
        (["--include", "other:0", SCRIPT], "localhost"),
        (["--elastic_training", SCRIPT], "--elastic_training"),
        ([], "SCRIPT"),
    ],
)
def test_a_wrong_command_leaves_nothing(words, message, tmp_path):
    assert message in call(ZEROD, "run", *words, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_all_after_the_scripts_name_is_the_scripts(tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(sys.argv[1:])")
    words = ["--workers", "9", "-m", "--", "é b", "--help", "train", ""]
    done = call(
        ZEROD, "run", "--num_gpus=1", "--master_port", "1234", "-m", "show", *words, cwd=tmp_path
    )
    assert done.stdout == f"{words}\n"
    assert "--master_port has no effect" in done.stderr
    assert len(list(tmp_path.glob("zerod-runs/show-*/summary.json"))) == 1


# Rank 0 keeps the GIL to the end, while Gloo's thread needs it to free the tensor.
LAST_COLLECTIVE = """
import atexit, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
def leave():
    sys.setswitchinterval(60)
    dist.all_reduce(torch.ones(4), async_op=True)
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass
dist.barrier()
if dist.get_rank() == 0:
    atexit.register(leave)
else:
    time.sleep(0.3)
    dist.all_reduce(torch.ones(4))
"""


def test_a_script_that_ends_with_a_collective_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(LAST_COLLECTIVE)
    done = call(ZEROD, "run", "--workers", 2, "--out", tmp_path / "out", tmp_path / "script.py")
    assert done.stderr.count("stands in for DeepSpeed") == 1, done.stderr


@pytest.mark.slow
def test_torchrun_runs_it_with_no_coordinator(undisturbed, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        SCRIPT.read_text().replace("required=True", 'default=os.environ["LOCAL_RANK"]')
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = call(*torchrun, "--nproc-per-node=2", "-m", "zerod.run", script, tmp_path)
    assert done.stdout.splitlines()[-1] == undisturbed[1].splitlines()[-1]


CONFINED = """
import os, pathlib, runpy, sys, tempfile, threading, torch
try:
    pathlib.Path(sys.argv.pop()).read_text()
except PermissionError:
    print("it is confined")
# As if killed processes with the next ids had left OpenMP's files.
torch.distributed.init_process_group("gloo")
thread = threading.Thread()
thread.start()
ids = range(thread.native_id, thread.native_id + 200)
stale = [pathlib.Path(f"/dev/shm/__KMP_REGISTERED_LIB_{i}_{os.getuid()}") for i in ids]
for file in stale if torch.distributed.get_rank() == 0 else ():
    file.write_bytes(b"0x1000-cafe-libomp.so".ljust(1024, bytes(1)))
torch.distributed.barrier()
assert len(list(torch.utils.data.DataLoader(torch.ones(4), num_workers=1, timeout=60))) == 4
tempfile.TemporaryFile()
runpy.run_path("resuming.py")
"""


def test_a_cluster_runs_it_confined_and_only_where_python_is_allowed(
    undisturbed, tmp_path, monkeypatch
):
    root, secret = tmp_path / "root", tmp_path / "secret"
    root.mkdir()
    secret.touch()
    (root / "resuming.py").write_text(SCRIPT.read_text())
    (root / "confined.py").write_text(CONFINED)
    monkeypatch.setenv("ZEROD_TOKEN", "a-token-for-this-test")
    with contextlib.ExitStack() as processes:
        server = processes.enter_context(
            in_background(ZEROD, "serve", "--state", tmp_path / "state", "--listen", "127.0.0.1:0")
        )
        monkeypatch.setenv("ZEROD_COORDINATOR", server.stdout.readline().strip())

        def add_worker(*flags):
            worker = in_background(
                ZEROD, "worker", "--root", root, "--device=cpu", "--no-query", *flags
            )
            processes.enter_context(worker).stdout.readline()

        add_worker()
        submit = [ZEROD, "submit", "--workers", 2, "--out", "out"]
        job = call(*submit, "confined.py", "out", secret, cwd=root).stdout.strip()
        client = zerod.Client()
        assert "--allow-python" in client.job(job)["status"]["reason"]
        add_worker("--allow-python")
        add_worker("--allow-python")
        status = client.wait(job)
        assert status["state"] == "JOB_STATE_SUCCEEDED", status["reason"]
        assert curve(root / "out") == curve(undisturbed[0])
        assert summary(root / "out")["steps"] == 6
        with pytest.warns(UserWarning, match="no connected worker can run it"):
            stray = client.submit("/elsewhere/m", "/elsewhere/d", "/elsewhere/out", priority=3)
        assert [one["status"]["priority"] for one in client.jobs(state="queued")] == [3]
        client.cancel(stray)
        client.delete(stray)
        assert [one["id"] for one in client.jobs()] == [job]
        if (
            "landlock"
            in client._native.read_log(json.dumps({"worker": client.workers()[0]["id"]["name"]}))
            .decode()
            .lower()
        ):
            pytest.skip("this kernel has no Landlock")
        assert "it is confined" in client.log(job)

        assert "--stage" in call(*submit, "--stage", 2, "confined.py", cwd=root, status=2).stderr
        assert (
            "fixed number"
            in call(*submit, "--min-workers", 1, "confined.py", cwd=root, status=2).stderr
        )
        missing = client.submit_script(["missing.py"], root / "other", directory=root)
        assert "missing.py" in client.wait(missing)["reason"]

        before = {path.name for path in (root / "out").iterdir()}
        call(ZEROD, "delete", job, "--files")
        zerods = {"logs", "metrics.jsonl", "state", "summary.json"}
        assert zerods < before
        assert {path.name for path in (root / "out").iterdir()} == before - zerods
