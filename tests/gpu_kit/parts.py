"""The kit's steps. Each takes the device, runs in its part's folder, and returns its figures."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import service
from service import KIT, Skipped, run

CUDA_KERNEL_TESTS = [KIT / "bin/cuda_kernels_test", "--gtest_filter=Gpu*"]
BENCHMARK = [sys.executable, KIT / "bench/throughput.py", "--workers=1"]


def selftest(device):
    command = [KIT / "bin/zerod", "selftest", "--json", f"--device={device}"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    if not report["passed"]:
        print(json.dumps(report))
        failed = [check["name"] for check in report["checks"] if check["outcome"] == "failed"]
        raise RuntimeError("; ".join(failed))
    return report


def gpu_tests(program, device):
    run(KIT / "bin" / program, "--gtest_filter=Gpu*", "--gtest_output=json:tests.json")
    suites = json.loads(Path("tests.json").read_text())["testsuites"]
    results = [test["result"] for suite in suites for test in suite["testsuite"]]
    passed, skipped = results.count("COMPLETED"), results.count("SKIPPED")
    if passed == 0:
        raise (Skipped if device == "cpu" else RuntimeError)(f"none of {skipped} tests saw a GPU")
    return {"passed": passed, "skipped": skipped}


def sanitize(tool, command, device):
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if device == "cpu" or program is None:
        raise Skipped("it needs a GPU and compute-sanitizer")
    # In the allocator's large blocks, an access beyond a tensor would go unseen.
    os.environ |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # The libraries probe for features with calls that may fail.
    flags = ["--target-processes=all", "--report-api-errors=no", "--error-exitcode=1"]
    run(program, f"--tool={tool}", *flags, *command)


def benchmark(model, flags, device):
    if device == "cpu":
        model, flags = (
            model.partition("-")[0] + "-tiny",
            [*flags, "--laps=1", "--rows=1", "--stages=3"],
        )
    run(*BENCHMARK, f"--device={device}", f"--models={model}", "--profile", *flags)


os.environ["ENGINE_BENCH"] = str(KIT / "bin/engine_bench")
SHORT_RUN = [*BENCHMARK, "--models=llama-tiny", "--stages=3", "--laps=1", "--packed", "--peers"]

# Each part's steps, the most telling first, with their time-outs in seconds.
PARTS = {
    1: {
        "selftest": (selftest, 180),
        "device-tests": (partial(gpu_tests, "engine_test"), 90),
        "kernel-tests": (partial(gpu_tests, "cuda_kernels_test"), 90),
        "memcheck-kernels": (partial(sanitize, "memcheck", CUDA_KERNEL_TESTS), 120),
        "memcheck-training": (partial(sanitize, "memcheck", SHORT_RUN), 120),
        "racecheck-kernels": (partial(sanitize, "racecheck", CUDA_KERNEL_TESTS), 180),
    },
    2: {
        "llama": (partial(benchmark, "llama-1b", []), 240),
        "llama-packed": (partial(benchmark, "llama-1b", ["--stages=2", "--packed"]), 180),
        "gpt2": (partial(benchmark, "gpt2", ["--stages=2"]), 180),
    },
    3: {
        "train": (service.undisturbed, 90),
        "kill-and-resume": (service.kill_and_resume, 90),
        "two-ranks": (partial(service.same_weights, ["--workers=2", "--stage=3"]), 120),
        "confined-worker": (service.confined_worker, 90),
        "python": (service.python_script, 90),
        "offload": (partial(service.same_weights, ["--workers=1", "--stage=3", "--offload"]), 90),
        "fp8": (service.fp8, 120),
        "plan": (service.plan_against_peak, 150),
    },
}
