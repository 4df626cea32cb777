"""Answers models/hf/transformers.h: a line of JSON for each line on the socket in argv[1]."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from zerod.hf import model, outline, text

# Each takes `trust_remote_code`, and then the request's arguments by name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "decode": text.decode,
    "describe": outline.describe,
    "encode": text.encode,
    "export": model.export,
    "fetch": model.fetch,
    "render": text.render,
    "tokenizer": text.describe,
}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print.
    for line in os.fdopen(int(sys.argv[1]), "rb"):
        function, trust_remote_code, arguments = json.loads(line)
        try:
            reply = {"result": FUNCTIONS[function](trust_remote_code, **arguments)}
        except Exception as error:
            reply = {"error": model.explain(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
