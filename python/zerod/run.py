"""python -m zerod.run SCRIPT [ARG...]: runs a script with zerod standing in for DeepSpeed."""

import atexit
import os
import runpy
import sys
import time
import types
from pathlib import Path

from zerod import stand_in


def run(args: list[str]) -> None:
    """`args` are as after `python`: a file, or "-m" and a module, and then its arguments."""
    stand_in.activate()
    # Gloo's threads take the GIL to free a collective's tensors, and one that still waits for it
    # when Python finalizes aborts the process. They cannot be joined while the script holds their
    # group, so they get a turn here, after the script's own exit handlers.
    atexit.register(time.sleep, 0.1)
    # It must last until Python's exit clears it, which flushes the files that the script left open.
    main = sys.modules["__main__"] = vars(sys)["_zerod_main"] = types.ModuleType("__main__")
    if args[0] == "-m":
        sys.argv, sys.path[0] = args[1:], os.getcwd()
        runpy._run_module_as_main(args[1])  # type: ignore[attr-defined]
    else:
        sys.argv, sys.path[0] = args, os.path.dirname(os.path.realpath(args[0]))
        main.__file__ = os.path.abspath(args[0])
        exec(compile(Path(args[0]).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    if sys.argv[1:] in ([], ["-m"], ["-h"], ["--help"]):
        sys.exit(__doc__)
    run(sys.argv[1:])
