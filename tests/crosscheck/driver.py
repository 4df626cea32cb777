"""Runs the program built from driver.cc."""

import os
import subprocess
from pathlib import Path


def run_driver(*args, stdin=b""):
    """Returns the lines that it prints."""
    program = Path(os.environ["ZEROD_BIN_DIR"]) / "crosscheck_driver"
    result = subprocess.run([program, *args], input=stdin, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().splitlines()
