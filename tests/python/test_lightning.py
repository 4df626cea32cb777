"""What Lightning asks of DeepSpeed on two GPUs, here on two CPU ranks."""

import pytest
from commands import SCRIPTS, ZEROD, call


@pytest.mark.slow
def test_fabric_gets_what_it_expects(tmp_path):
    done = call(
        ZEROD, "run", "--workers=2", "--out", tmp_path, SCRIPTS / "fabric_checks.py", tmp_path
    )
    assert "all 7 checks hold" in done.stdout
