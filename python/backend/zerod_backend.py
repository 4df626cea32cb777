"""What pip calls to build the package (PEP 517)."""

import base64
import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import environment

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VERSION = re.findall(r'kVersion.*"(.*)"', (ROOT / "core" / "version.h").read_text())[0]
NAME = f"zerod-{VERSION}"
PYTHON = f"cp{sys.version_info.major}{sys.version_info.minor}"
TAG = f"{PYTHON}-{PYTHON}{sys.abiflags}-{sysconfig.get_platform().replace('-', '_')}"

METADATA = f"""Metadata-Version: 2.4
Name: zerod
Version: {VERSION}
Summary: ZeRO training, for scripts that are written for DeepSpeed
License-Expression: Apache-2.0
Requires-Python: >=3.10
Requires-Dist: torch>=2.10
Description-Content-Type: text/markdown

"""


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    environment.describe()  # If there is no PyTorch, it says so before pip fetches one.
    folder = Path(metadata_directory) / f"{NAME}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_bytes(METADATA.encode() + (ROOT / "README.md").read_bytes())
    (folder / "LICENSE").write_bytes((ROOT / "LICENSE").read_bytes())
    (folder / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: zerod\nRoot-Is-Purelib: false\nTag: {TAG}\n"
    )
    return folder.name


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    name = f"{NAME}-{TAG}.whl"
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        record = f"{prepare_metadata_for_build_wheel(folder)}/RECORD"
        subprocess.run([HERE / "stage", sys.executable, tree / "zerod"], check=True)
        command = tree / f"{NAME}.data" / "scripts" / "zerod"
        command.parent.mkdir(parents=True)
        command.write_bytes(b"#!python\n" + (HERE / "command.py").read_bytes())
        command.chmod(0o755)

        lines = [f"{record},,"]
        with zipfile.ZipFile(
            Path(wheel_directory) / name, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
        ) as wheel:
            for file in sorted(filter(Path.is_file, tree.rglob("*"))):
                path = file.relative_to(tree)
                wheel.write(file, path)
                digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest())
                lines.append(f"{path},sha256={digest.decode().rstrip('=')},{file.stat().st_size}")
            wheel.writestr(record, "\n".join(lines) + "\n")
    return name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Of the last commit."""
    archive = Path(sdist_directory).resolve() / f"{NAME}.tar.gz"
    metadata = f"--add-virtual-file={NAME}/PKG-INFO:{METADATA}"
    subprocess.run(
        ["git", "archive", f"--prefix={NAME}/", metadata, "-o", archive, "HEAD"],
        cwd=ROOT,
        check=True,
    )
    return archive.name
