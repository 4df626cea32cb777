"""What a coordinator is told of an exception."""

import re
import sys
import traceback
from types import TracebackType

import torch.distributed as dist

from zerod import _C, process

_LONGEST = 3500  # Bytes. The coordinator cuts a message at its end, where the error is.
_LAUNCHERS = ("runpy", "zerod.rank", "zerod.run")
_OF_A_PEER = re.compile(r"gloo.*(Connection (closed|reset|refused)|Broken pipe)", re.DOTALL)


def _is_of_a_peer(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_network = isinstance(error, (dist.DistBackendError, dist.DistNetworkError))
    return is_network or bool(_OF_A_PEER.search(str(error))) or _is_of_a_peer(error.__context__)


def describe(error: BaseException, trace: TracebackType | None) -> tuple[str, bool]:
    """Returns its traceback, and whether it only comes of a lost peer."""
    while (
        trace
        and trace.tb_next
        and trace.tb_frame.f_globals.get("__spec__")
        and trace.tb_frame.f_globals["__spec__"].name in _LAUNCHERS
    ):
        trace = trace.tb_next
    caller = trace and trace.tb_frame.f_globals.get("__spec__")
    if isinstance(error, _C.UsageError) and caller and caller.name == "zerod.hf.rank":
        return str(error), False  # No code of the user's is in that traceback.
    text = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
    if process.has_lost_peer() or _is_of_a_peer(error):
        return traceback.format_exception_only(error)[-1].strip(), True
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _LONGEST:
        print(text, file=process.log or sys.stderr, flush=True)
        encoded = b"...\n" + encoded[-_LONGEST:].split(b"\n", 1)[-1]
    return f"\n{encoded.decode(errors='replace')}\n", False
