"""Who gets zerod for `import deepspeed`, and what they get."""

import os
import sys

from commands import call

USES = """
import importlib.metadata, subprocess, sys
import deepspeed, pytest, zerod
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs_all_live as estimate

assert deepspeed.initialize is zerod.initialize
assert deepspeed.ops.adam.FusedAdam is zerod.ops.adam.FusedAdam
assert importlib.metadata.version("deepspeed") == deepspeed.__version__ == "0.19.6+zerod"

class Pipeline(PipelineModule):
    pass

for use, name in [
    (Pipeline, "deepspeed.pipe.PipelineModule"),
    (estimate, "deepspeed.runtime.zero.stage3.estimate"),
    (deepspeed.init_inference, "deepspeed.init_inference"),
    (lambda: deepspeed.moe.layer.MoE(), "deepspeed.moe"),
    (deepspeed.ops.op_builder.AsyncIOBuilder().load, "AsyncIO"),
]:
    with pytest.raises(NotImplementedError, match=name):
        use()
subprocess.run([sys.executable, "-c", "import deepspeed; print(deepspeed.__version__)"], check=True)
"""


def test_it_is_in_force_only_when_asked_for(tmp_path):
    real = tmp_path / "site" / "deepspeed"
    real.mkdir(parents=True)
    (real / "__init__.py").write_text("__version__ = 'real'")
    environment = os.environ | {"PYTHONPATH": str(real.parent)}
    (tmp_path / "uses.py").write_text(USES)

    done = call(sys.executable, "-m", "zerod.run", tmp_path / "uses.py", env=environment)
    assert done.stdout == "0.19.6+zerod\n"
    assert done.stderr.count("\n") == done.stderr.count("stands in for DeepSpeed") == 1
    alone = "import zerod, deepspeed; print(deepspeed.__version__)"
    assert call(sys.executable, "-c", alone, env=environment).stdout == "real\n"


def test_another_pytorch_is_an_error_at_import():
    other = "import torch; torch.__version__ = '2.99.0'; import zerod"
    errors = call(sys.executable, "-c", other, status=1).stderr
    assert "ImportError: zerod was built for PyTorch 2." in errors
    assert "this is PyTorch 2.99.0" in errors
