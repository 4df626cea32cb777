"""Makes `import deepspeed` give zerod, in this process and in its children."""

import os
import sys
from pathlib import Path

from zerod import _C, process

# It has a package `deepspeed` and its metadata, which frameworks check. Nothing else finds it.
FOLDER = str(Path(__file__).parent / "path")


def activate() -> None:
    if "deepspeed" in sys.modules and FOLDER not in sys.path:
        raise _C.UsageError("DeepSpeed has been imported already, so zerod cannot stand in for it")
    if FOLDER not in sys.path:
        sys.path.insert(1, FOLDER)
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [FOLDER, os.environ.get("PYTHONPATH")])
        )
    process.say(f"version {_C.version} stands in for DeepSpeed")
    __import__("deepspeed")
