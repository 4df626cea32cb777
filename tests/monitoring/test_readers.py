"""Real jobs, as a real Prometheus, TensorBoard and Firefox see them: `tests/run monitoring`."""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import urllib.parse
from pathlib import Path
from types import SimpleNamespace

import pytest
from browser import firefox
from support import fetch_json, free_port, running, wait_for
from tensorboard.backend.event_processing import event_accumulator

ZEROD = Path(os.environ["ZEROD_BIN_DIR"]) / "zerod"
NAME = '<b id="bold">a</b> "é" \\n'
BATCH = 4


def job_flags(folder):
    """Of a tiny GPT-2 that learns to count."""
    (folder / "model").mkdir()
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    (folder / "model/config.json").write_text(json.dumps({"model_type": "gpt2"} | sizes))
    generator = random.Random(0)
    for name, rows in (("train", 256), ("eval", 8)):
        starts = (generator.randrange(48) for _ in range(rows))
        lines = (json.dumps({"input_ids": list(range(at, at + 16))}) + "\n" for at in starts)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    flags = ["--model", folder / "model", "--data", folder / "train.jsonl", "--out", folder / "out"]
    flags += ["--eval-data", folder / "eval.jsonl", "--eval-every", 50, "--from-scratch"]
    return [*flags, "--batch-size", BATCH, "--lr", 0.003, "--workers", 2, "--threads", 1]


def kill_a_rank(parent):
    """Of those below the process `parent`."""
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        for child in children.read_text().split():
            if Path(f"/proc/{child}/comm").read_text().strip() == "zerod-rank":
                os.kill(int(child), signal.SIGKILL)
                return True
            if kill_a_rank(child):
                return True
    return False


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as browser:
        yield browser


@pytest.fixture
def cluster(tmp_path):
    """A coordinator with TLS and two workers, on a job that outlasts any test."""
    keys, address, page = tmp_path / "keys", f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    subprocess.run([ZEROD, "credentials", keys, "--host", "127.0.0.1"], check=True)

    def command(role, *words):
        return [str(word) for word in (ZEROD, *words, "--credentials", keys / role)]

    def operate(*words):
        words = command("operator", *words, "--coordinator", address)
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    with contextlib.ExitStack() as stack:
        serve = ["serve", "--state", tmp_path / "db", "--listen", address, "--http", page]
        stack.enter_context(running(command("coordinator", *serve), tmp_path / "server.log"))
        wait_for(lambda: f"https://{page}/" in (tmp_path / "server.log").read_text())
        for name in ("left", "right"):
            work = ["worker", "--coordinator", address, "--root", tmp_path, "--name", name]
            worker = stack.enter_context(
                running(command("worker", *work), tmp_path / f"{name}.log")
            )
        flags = [*job_flags(tmp_path), "--steps", 10**6, "--checkpoint-every", 100]
        job = operate("submit", *flags, "--name", NAME)
        yield SimpleNamespace(
            keys=keys, page=page, job=job, flags=flags, operate=operate, worker=worker
        )
    token = (keys / "viewer/token").read_bytes().strip()
    assert [log for log in tmp_path.rglob("*.log") if token in log.read_bytes()] == []


def test_prometheus_scrapes_over_tls_with_the_viewers_token(cluster, tmp_path):
    def scrape(role):
        return {
            "job_name": role,
            "scrape_interval": "1s",
            "scheme": "https",
            "tls_config": {"ca_file": str(cluster.keys / role / "ca.pem")},
            "authorization": {"credentials_file": str(cluster.keys / role / "token")},
            "static_configs": [{"targets": [cluster.page]}],
        }

    config, address = tmp_path / "prometheus.yml", f"127.0.0.1:{free_port()}"
    config.write_text(json.dumps({"scrape_configs": [scrape("viewer"), scrape("worker")]}))

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        return [
            (row["metric"], float(row["value"][1])) for row in fetch_json(url)["data"]["result"]
        ]

    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'series'}"]
    with running(["prometheus", *flags, f"--web.listen-address={address}"], tmp_path / "prom.log"):
        wait_for(lambda: query("zerod_job_step > 50 and zerod_job_tokens_per_second > 0"))
        busy = query("zerod_worker_compute_seconds > 0 and zerod_worker_memory_bytes > 1e7")
        assert sorted(labels["worker"] for labels, _ in busy) == ["left", "right"]
        assert [labels["name"] for labels, _ in query("zerod_job_info")] == [NAME]

        cluster.operate("pause", cluster.job)
        wait_for(lambda: query('zerod_job_state{state="paused"}'))
        status = json.loads(cluster.operate("status", cluster.job, "--json"))
        for key in ("step", "loss", "eval_loss"):
            assert [value for _, value in query(f"zerod_job_{key}")] == [status[key]]
        wait_for(lambda: len(query("up")) == 2)
        assert {labels["job"]: up for labels, up in query("up")} == {"viewer": 1, "worker": 0}


def curve(browser, chart):
    script = "return document.querySelector(arguments[0])?.getAttribute('points')"
    return browser.run(script, f"#{chart} .curve") or ""


def see_the_curves_move(browser):
    for chart in ("loss", "lr", "grad_norm", "tokens_per_second"):
        wait_for(lambda chart=chart: len(curve(browser, chart).split()) > 10)
        first = curve(browser, chart)
        assert "NaN" not in first
        wait_for(lambda chart=chart, first=first: curve(browser, chart) != first)


def test_a_browser_signs_in_and_follows_a_job(browser, cluster):
    browser.open(f"https://{cluster.page}/")
    wait_for(lambda: browser.text("#sign-in"))
    browser.type("#token", (cluster.keys / "worker/token").read_text().strip() + "\ue007")
    wait_for(lambda: "worker's token" in browser.text("#refusal"))
    assert browser.text("#app") == ""
    browser.type("#token", (cluster.keys / "viewer/token").read_text().strip() + "\ue007")

    see_the_curves_move(browser)
    assert browser.text("#name") == NAME
    assert browser.run("return document.getElementById('bold')") is None
    wait_for(lambda: "evaluation" in browser.text("#loss"))
    wait_for(lambda: "step-" in browser.text("#checkpoints"))
    assert re.search(r"left\s+\d+ MiB\s+[\d.]+ m?s\s+[\d.]+ m?s", browser.text("#members"))

    assert kill_a_rank(cluster.worker.pid)
    wait_for(lambda: re.search("Rolled back.*signal 9", browser.text("#timeline"), re.DOTALL))
    cluster.operate("resize", cluster.job, 1)
    wait_for(lambda: re.search("Started on 1 .*Resized", browser.text("#timeline"), re.DOTALL))

    cluster.operate("pause", cluster.job)
    wait_for(lambda: browser.text("#state") == "paused")
    whole = curve(browser, "loss")
    browser.drag("#loss svg", -100, 100)
    wait_for(lambda: browser.text("#charts .unzoom"))
    assert curve(browser, "loss") != whole
    browser.click("#charts .unzoom")
    wait_for(lambda: curve(browser, "loss") == whole)

    browser.click("#pool-link")
    wait_for(lambda: browser.text("#pool").count("free") == 2)
    fetched = browser.run("return performance.getEntriesByType('resource').map((e) => e.name)")
    assert {urllib.parse.urlsplit(url).netloc for url in fetched} == {cluster.page}


def test_a_browser_shows_a_jobs_setup_and_log_and_compares_jobs(browser, cluster, tmp_path):
    def submit(name, *changes):
        flags = dict(zip(changes[::2], changes[1::2], strict=True)) | {"--out": tmp_path / name}
        words = [
            flags.get(before, word) for before, word in itertools.pairwise(["", *cluster.flags])
        ]
        return cluster.operate("submit", *words, "--name", name, "--priority", 1)

    cluster.operate("wait", cluster.job, "--step", 100)
    broken = submit("broken", "--data", tmp_path / "missing.jsonl")
    short = submit("short", "--steps", 60)
    cluster.operate("wait", short)
    cluster.operate("pause", cluster.job)
    token = (cluster.keys / "viewer/token").read_text().strip()
    browser.open(f"https://{cluster.page}/#job={broken}&token={token}")
    wait_for(lambda: "missing.jsonl" in browser.text("#reason"))
    assert browser.text("#charts") == browser.text("#logs") == ""

    browser.open(f"https://{cluster.page}/#job={cluster.job}")
    wait_for(lambda: re.search("Pre-empted.*operator", browser.text("#timeline"), re.DOTALL))
    for part in ("#setup summary", "#logs summary"):
        browser.click(part)
    wait_for(lambda: "train.jsonl" in browser.text("#facts"))
    assert json.loads(browser.text("#config"))["train_batch_size"] == BATCH
    wait_for(lambda: browser.text("#log"))
    assert browser.text("#log").strip() == (cluster.operate("logs", cluster.job) or "It is empty.")

    browser.type("#search", "SHORT oper")
    wait_for(lambda: browser.run("return document.querySelectorAll('#jobs .entry').length") == 1)
    browser.click("#jobs .toggle")
    wait_for(lambda: browser.run("return !!document.querySelector('#all-loss .curve.run-1')"))
    assert "short" in browser.text("#compared") and browser.text("#job") == ""

    def roughness():
        heights = [float(point.split(",")[1]) for point in curve(browser, "all-loss").split()]
        return sum(abs(b - a) for a, b in itertools.pairwise(heights))

    rough = roughness()
    browser.type("#overlay .smoothing", "\ue010")  # The End key.
    assert roughness() < rough / 2
    linear = curve(browser, "all-loss")
    browser.click("#overlay .log-axis")
    assert curve(browser, "all-loss") != linear
    assert "NaN" not in browser.run("return document.getElementById('overlay').innerHTML")


def test_the_file_that_train_names_signs_a_browser_in(browser, tmp_path):
    log = tmp_path / "train.log"
    with running([ZEROD, "train", *job_flags(tmp_path), "--steps", 10**6], log):
        page, file = wait_for(
            lambda: re.search(r"(http://\S+).*(file://\S+)", log.read_text())
        ).groups()
        browser.open(file)
        see_the_curves_move(browser)
        assert browser.call("url") == page
    wait_for(lambda: "does not answer" in browser.text("#problem"))


def test_tensorboard_sees_each_step_once_after_the_job_went_back(tmp_path):
    steps, log, events = 600, tmp_path / "train.log", tmp_path / "events"
    flags = [*job_flags(tmp_path), "--steps", steps, "--checkpoint-every", 300]
    for key, value in {"enabled": "true", "output_path": events, "job_name": "count"}.items():
        flags += ["--set", f"tensorboard.{key}={value}"]
    metrics = tmp_path / "out/metrics.jsonl"
    with running([ZEROD, "train", *flags], log) as train:
        wait_for(lambda: metrics.read_text().count("\n") > 360)
        assert kill_a_rank(train.pid)
        assert train.wait() == 0, log.read_text()
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["recoveries"] == 1
    assert len(list(events.glob("count/events.*"))) == 2
    rows = [json.loads(line) for line in metrics.read_text().splitlines()]

    def check(read):
        for tag, key in {"train_loss": "loss", "lr": "lr", "grad_norm": "grad_norm"}.items():
            points = read("count", f"Train/Samples/{tag}")
            assert [x for x, _ in points] == [BATCH * step for step in range(1, steps + 1)]
            assert [y for _, y in points] == pytest.approx([row[key] for row in rows], rel=1e-7)
        points = read("count/eval", "Train/Samples/eval_loss")
        assert [x for x, _ in points] == [BATCH * step for step in range(0, steps + 1, 50)]
        assert points[-1][1] == pytest.approx(summary["eval_loss"], rel=1e-7)

    def read_with_the_library(run, tag):
        reader = event_accumulator.EventAccumulator(str(events / run)).Reload()
        return [(point.step, point.value) for point in reader.Scalars(tag)]

    check(read_with_the_library)

    # The program has two loaders, with different rules for a job that went back.
    for fast in ("true", "false"):
        port = free_port()

        def read_from_the_program(run, tag, port=port):
            query = urllib.parse.urlencode({"run": run, "tag": tag})
            url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?{query}"
            wait_for(lambda: fetch_json(url)[-1][1] == BATCH * steps)
            return [(x, y) for _, x, y in fetch_json(url)]

        command = ["tensorboard", "--logdir", events, "--host", "127.0.0.1", "--port", port]
        with running([*command, "--load_fast", fast], tmp_path / "tensorboard.log"):
            check(read_from_the_program)
