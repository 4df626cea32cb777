"""Tokenizers and chat templates. Offsets are in bytes of UTF-8."""

import functools
import json
from typing import Any

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

_WORD = "a"  # Stands for the text before a piece, or between a document's special tokens.


@functools.cache
def _load(trust: bool, folder: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    tokenizer.model_max_length = 1 << 60
    return tokenizer


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def describe(trust: bool, folder: str) -> dict[str, Any]:
    tokenizer = _load(trust, folder)
    inner, whole = _ids(tokenizer, _WORD), tokenizer.encode(_WORD)
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(inner)] == inner)
    names = tokenizer.special_tokens_map
    return {
        "leading": whole[:start],
        "trailing": whole[start + len(inner) :],
        "eos": tokenizer.eos_token_id,
        "added": [*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids],
        "named": {name: token for name, token in names.items() if isinstance(token, str)},
    }


def encode(
    trust: bool, folder: str, text: str, continues: bool, spans: list[list[int]]
) -> dict[str, Any]:
    """Marks each token that has a part in one of `spans`."""
    tokenizer = _load(trust, folder)
    if continues:  # At the start of a text, a tokenizer may add a space.
        return {"ids": _ids(tokenizer, _WORD + text)[len(_ids(tokenizer, _WORD)) :]}
    data = text.encode()
    ranges = [[len(data[:offset].decode()) for offset in span] for span in spans]
    if spans and getattr(tokenizer, "is_fast", False):
        found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, places = found["input_ids"], found["offset_mapping"]
    else:  # It has no offsets, so places are counted in tokens.
        ids = _ids(tokenizer, text)
        ranges = [[len(_ids(tokenizer, text[:offset])) for offset in span] for span in ranges]
        places = [(i, i + 1) for i in range(len(ids))]
    # A token of spaces may have its place trimmed to nothing, at its end.
    marks = [
        any(min(first, last - 1) < end and begin < last for begin, end in ranges if begin < end)
        for first, last in places
    ]
    return {"ids": ids, "marks": marks}


def decode(trust: bool, folder: str, ids: list[int]) -> str:
    return str(_load(trust, folder).decode(ids, clean_up_tokenization_spaces=False))


def render(_trust: bool, template: str, variables: dict[str, str]) -> dict[str, Any]:
    values = {name: json.loads(value) for name, value in variables.items()}
    result: Any = render_jinja_template(
        [values.pop("messages")],
        chat_template=template,
        return_assistant_tokens_mask="endgeneration" in template,
        **values,
    )
    (text,), generations = result
    spans = [[len(text[:at].encode()) for at in span] for chat in generations for span in chat]
    return {"text": text, "generations": spans}
