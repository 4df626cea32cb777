"""`zerod import`, which gives it the checkpoint and --out."""

import sys
from pathlib import Path

from zerod import _C, checkpoints
from zerod.deepspeed_checkpoint import is_one, open_state


def main() -> int:
    source, out = map(Path, sys.argv[1:])
    try:
        folder = source if is_one(source) else checkpoints.find(source)
        if folder is None or not is_one(folder):
            raise _C.UsageError(
                f"{folder or source} is no checkpoint of DeepSpeed's: it has no *_model_states.pt"
                + ("" if folder else ", and no file `latest`")
            )
        folder = folder.resolve()
        if folder in (out.resolve() / folder.name, out.resolve()):
            raise _C.UsageError(f"--out {out} holds the checkpoint itself. Choose another folder")
        state = open_state(folder)
        state.write(out, folder.name)
        checkpoints.set_latest(out, folder.name)
    except (_C.Error, OSError) as error:
        print(f"zerod: {error}", file=sys.stderr)
        return 2 if isinstance(error, (_C.UsageError, _C.DamagedCheckpointError)) else 1
    print(f"Imported {folder} (step {state.step}) as {out / folder.name}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
