"""A reader that follows docs/checkpoints.md, with safetensors and xxhsum, reads a checkpoint."""

import json
import math
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file

CHECKPOINT = Path(__file__).parents[1] / "fixtures/checkpoint_v1"
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "I64": torch.int64, "U8": torch.uint8}


def checksum(data):
    program = Path(os.environ["ZEROD_BIN_DIR"]).parents[1] / "env/bin/xxhsum"
    result = subprocess.run([program, "-H3"], input=data, capture_output=True, check=True)
    return result.stdout.decode().split()[0].removeprefix("XXH3_")


def test_the_documented_format_is_the_stored_one():
    text = (CHECKPOINT / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == checksum(text.partition(b"\n")[2])

    elements = {}
    for shard in manifest["shards"]:
        path = CHECKPOINT / f"shard-{shard['worker']:05}.safetensors"
        assert shard["header_checksum"] == checksum(path.read_bytes()[: shard["header_bytes"]])
        stored = load_file(path)
        for piece in shard["pieces"]:
            values = stored.pop("{tensor}:{slot}:{first}".format(**piece))
            assert (values.dtype, values.shape) == (DTYPES[piece["dtype"]], (piece["count"],))
            assert piece["checksums"] == checksum(values.view(torch.uint8).numpy().tobytes())
            indices = range(piece["first"], piece["first"] + piece["count"])
            elements.setdefault((piece["tensor"], piece["slot"]), []).extend(indices)
        assert not stored

    for tensor in manifest["tensors"]:
        for slot in tensor["slots"]:
            found = sorted(elements.get((tensor["name"], slot), []))
            assert found == list(range(math.prod(tensor["shape"])))
