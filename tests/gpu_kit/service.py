"""The steps that run the whole service, on a small Llama and rows that it can learn."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KIT = Path(__file__).resolve().parent
ZEROD = KIT / "bin/zerod"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
STEPS = 200
PLAN_TOLERANCE = 0.15


class Skipped(Exception):
    pass


def run(*command, **options):
    return subprocess.run(command, check=True, **options)


def ask(*arguments):
    return json.loads(run(ZEROD, *arguments, "--json", stdout=subprocess.PIPE).stdout)


def inputs(device, model=LLAMA, lengths=range(16, 65)):
    """Returns the flags of a new job. Each row counts up from a random token."""
    folder, generator = Path(tempfile.mkdtemp(dir=Path.cwd())), random.Random(0)
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(model))
    with (folder / "rows.jsonl").open("w") as rows:
        for _ in range(256):
            first, length = generator.randrange(512), generator.choice(lengths)
            print(json.dumps({"input_ids": [(first + i) % 512 for i in range(length)]}), file=rows)
    flags = [f"--model={folder}/model", f"--data={folder}/rows.jsonl", f"--device={device}"]
    return [*flags, "--from-scratch"]


def job(device, out, **rows):
    flags = ["--precision=bf16", "--batch-size=4", "--micro-batch-size=2", "--lr=3e-3"]
    return [*inputs(device, **rows), *flags, f"--steps={STEPS}", f"--out={Path(out).resolve()}"]


def learnt(out):
    summary = json.loads(Path(out, "summary.json").read_text())
    assert summary["final_loss"] < 1, f"the loss fell only to {summary['final_loss']}, from 6.2"
    return summary


def undisturbed(device):
    """Trains only once in a part."""
    if not Path("undisturbed/summary.json").exists():
        run(ZEROD, "train", *job(device, "undisturbed"), "--reproducible", "--workers=1")
    return learnt("undisturbed")


def as_undisturbed(device, out):
    summary, expected = learnt(out), undisturbed(device)["weights_hash"]
    assert summary["weights_hash"] == expected, f"{summary['weights_hash']} is not {expected}"
    return summary


def same_weights(flags, device):
    out = tempfile.mkdtemp(dir=".")
    run(ZEROD, "train", *job(device, out), "--reproducible", *flags)
    return as_undisturbed(device, out)


def kill_and_resume(device):
    command = [ZEROD, "train", *job(device, "killed"), "--reproducible", "--workers=1"]
    with subprocess.Popen([*command, "--checkpoint-every=20"]) as train:
        while train.poll() is None and not Path("killed/checkpoints/step-40").exists():
            time.sleep(0.005)
        train.kill()
    run(*command)
    summary = as_undisturbed(device, "killed")
    assert summary["recoveries"] == 1, "the job ended before it was killed"
    return summary


def confined_worker(device):
    """Rows of one length take cuDNN's attention, which loads NVRTC inside the sandbox."""
    os.chdir(tempfile.mkdtemp(dir="."))
    run(ZEROD, "credentials", "../keys", "--host=localhost")
    serve = [ZEROD, "serve", "--credentials=../keys/coordinator", "--state=../state", "--http=off"]
    coordinator = subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)
    os.environ["ZEROD_COORDINATOR"] = coordinator.stdout.readline().split()[-1]
    os.environ["ZEROD_CREDENTIALS"] = "../keys/operator"
    root = ["--credentials=../keys/worker", f"--root={Path.cwd()}", f"--device={device}"]
    subprocess.Popen([ZEROD, "worker", *root])
    submitted = ask("submit", *job(device, "confined", lengths=[64]))
    run(ZEROD, "watch", str(submitted["id"]))
    return learnt("confined")


def python_script(device):
    """It stops half way, and resumes at another stage."""
    # Python would load the system's C++ library and OpenSSL first, which may be too old.
    libraries = os.pathsep.join(filter(None, [str(KIT / "lib"), os.environ.get("LD_LIBRARY_PATH")]))
    os.environ |= {"ZEROD_PYTHON": sys.executable, "PYTHONPATH": str(KIT)}
    os.environ |= {"LD_LIBRARY_PATH": libraries}
    command = [ZEROD, "run", f"--device={device}", "--out=script", KIT / "train.py"]
    run(*command, "--checkpoints=saved", "--stage=3", "--steps=100")
    run(*command, "--checkpoints=saved", "--stage=2")
    lines = Path("script/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert len(losses) == 200 and sum(losses[100:110]) < sum(losses[:10]) / 5, losses
    return {"first_loss": losses[0], "final_loss": losses[-1]}


def fp8(device):
    run(ZEROD, "train", *job(device, "fp8"), "--workers=1", "--set=fp8.enabled=true")
    return learnt("fp8")


def gpu_peak(command):
    """The most bytes that the driver counts on the first GPU while the command runs."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", "-i", gpu, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    samples = [int(subprocess.check_output(query))]
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            samples.append(int(subprocess.check_output(query)))
    assert process.returncode == 0, "the job failed"
    return (max(samples) - samples[0]) << 20


def plan_against_peak(device):
    rows, tokens, steps = (16, 1024, 20) if device == "cuda" else (2, 256, 2)
    flags = [*inputs(device, {"model_type": "gpt2"}, [tokens]), "--workers=1", f"--steps={steps}"]
    flags += [f"--batch-size={rows}", f"--micro-batch-size={rows}"]
    plan, command = ask("plan", *flags), [ZEROD, "train", *flags, "--out=planned"]
    if device == "cuda":
        peak = gpu_peak(command)
    else:
        run(*command)
        peak = json.loads(Path("planned/summary.json").read_text())["peak_rss_bytes"][0]
    figures = {"plan": plan["bytes_per_worker"], "peak": peak, "terms": plan["memory"]}
    assert abs(figures["plan"] / peak - 1) <= PLAN_TOLERANCE, figures
    return figures
