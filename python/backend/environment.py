"""Prints, as JSON, what a build needs to know of this Python and its PyTorch."""

import importlib.util
import json
import runpy
import sys
import sysconfig
from pathlib import Path


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(
            f"{sys.executable} has no {package}. zerod is built for the PyTorch that it finds: "
            "install torch 2.10 or later first, and give pip --no-build-isolation"
        )
    return Path(spec.submodule_search_locations[0]).resolve()


def describe() -> dict[str, str]:
    """It does not import torch, which takes seconds."""
    torch = folder_of("torch")
    version = runpy.run_path(str(torch / "version.py"))
    # It must be the pybind11 that PyTorch was built with. A wheel has it, and conda depends on it.
    has_pybind11 = (torch / "include" / "pybind11").is_dir()
    # In conda-forge's package it is a link, and LibTorch is in the environment's own folders.
    library = (torch / "lib" / "libtorch_python.so").resolve()
    return {
        "python_include": sysconfig.get_path("include"),
        "pybind11_include": str((torch if has_pybind11 else folder_of("pybind11")) / "include"),
        "prefix": str(Path(sys.base_prefix).resolve()),
        "torch": str(torch),
        "libtorch": str(library.parents[1]),
        "torch_python": str(library),
        "torch_version": version["__version__"],
        "cuda": version["cuda"] or "",
        "suffix": sysconfig.get_config_var("EXT_SUFFIX"),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
