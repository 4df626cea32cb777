"""Chats have the text and the tokens that `transformers` gives them, and the right targets.

The real templates are SmolLM2's, those that TRL and Axolotl ship, and any *.jinja in the folder
that ZEROD_TEMPLATES names.
"""

import functools
import itertools
import json
import os
import re
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest
from families import SMOLLM, folder_of
from text_driver import ask, ask_model, files_in
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ARGUMENTS = {"city": "Zürich <CH>", "days": 2}
CALL = {"id": "abcde1234", "type": "function", "function": {"name": "sky", "arguments": ARGUMENTS}}
FIELDS = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How long"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["city"]}
TOOL = {"name": "sky", "description": "It's a forecast", "parameters": SCHEMA}
FIRST, SECOND = "Re\u0301ponse une 👍", "  <b>Second\n"
THOUGHTS = "<think>\nHm.\n</think>\n\n"
ONE = [say("user", "Query one"), say("assistant", FIRST)]
TWO = [say("system", "Rules"), *ONE, say("user", " Query 東京 "), say("assistant", SECOND)]
CHATS = {
    "one": {"messages": ONE},
    "two": {"messages": TWO},
    "open": {"messages": TWO[:-1]},
    "thoughts": {"messages": [say("user", "Query"), say("assistant", THOUGHTS + "Done")] * 2},
    "tools": {
        "messages": [
            say("user", "Query"),
            say("assistant", "", tool_calls=[CALL]),
            say("tool", "Sunny", name="sky", tool_call_id=CALL["id"]),
            say("assistant", "Done"),
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
}


@functools.cache
def real_templates():
    found = {}
    for package in ["trl==1.16.0", "axolotl==0.21.0"]:
        for name, text in files_in(package, ".jinja").items():
            found[f"{package.partition('=')[0]}/{name.removesuffix('.jinja')}"] = text.decode()
    if folder := os.environ.get("ZEROD_TEMPLATES"):
        found |= {file.name: file.read_text() for file in sorted(Path(folder).glob("*.jinja"))}
    return found


@pytest.fixture(autouse=True)
def zerods_date():
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = datetime(2025, 1, 1)
        yield


def runs_of_targets(tokenizer, reply):
    groups = itertools.groupby(zip(reply["ids"], reply["targets"], strict=True), lambda p: p[1])
    decode = functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    return [decode([token for token, _ in group]) for is_target, group in groups if is_target]


def answers(end, change=lambda text: text, call=None, **special):
    """The targets of each chat, from what the template does to an answer's text."""
    thought = change(THOUGHTS + "Done")
    texts = {
        "one": [change(FIRST)],
        "two": [change(FIRST), change(SECOND)],
        "open": [change(FIRST)],
        "thoughts": [thought, thought],
    }
    if call:
        texts["tools"] = [call, change("Done")]
    return {chat: [text + end for text in each] for chat, each in (texts | special).items()}


def composed(text):
    return text.replace("e\u0301", "é")


CALL_JSON = json.dumps(CALL["function"], ensure_ascii=False)
QWEN_CALL = f"<tool_call>\n{CALL_JSON}\n</tool_call>"
MISTRAL_CALL = f'[{CALL_JSON[:-1]}, "id": "abcde1234"}}]'
LLAMA_CALL = CALL_JSON.replace("arguments", "parameters")
NO_THOUGHTS = "<think>\n\n</think>\n\n"
QWEN3 = {
    "one": [NO_THOUGHTS + composed(FIRST)],
    "two": [composed(FIRST), NO_THOUGHTS + SECOND],
    "thoughts": ["Done", THOUGHTS + "Done"],
    "tools": [QWEN_CALL, NO_THOUGHTS + "Done"],
}
TARGETS = [
    # The header's newline and the spaces that begin the second answer are one token.
    (SMOLLM, None, answers("<|im_end|>", two=[FIRST, "\n" + SECOND])),
    ("qwen", "axolotl/chatml", answers("<|im_end|>", composed)),
    ("qwen", "trl/qwen2_5", answers("<|im_end|>", composed, QWEN_CALL)),
    ("qwen", "trl/qwen3", answers("<|im_end|>", composed, **QWEN3)),
    ("llama3", "trl/llama3", answers("<|eot_id|>", str.strip)),
    ("llama3", "trl/llama3_1", answers("<|eot_id|>", str.strip, LLAMA_CALL)),
    ("llama3", "trl/llama3_2", answers("<|eot_id|>", str.strip, LLAMA_CALL)),
    ("mistral_v1", "axolotl/mistral_v1", answers("</s>", lambda text: " " + text)),
    (
        "mistral_v3",
        "axolotl/mistral_v2v3",
        answers("</s>", lambda text: " " + text.strip(), "[TOOL_CALLS] " + MISTRAL_CALL),
    ),
    ("tekken", "axolotl/mistral_v3_tekken", answers("</s>", call="[TOOL_CALLS]" + MISTRAL_CALL)),
]


@pytest.mark.parametrize("model, name, targets", TARGETS, ids=[str(row[1]) for row in TARGETS])
def test_text_tokens_and_targets(model, name, targets, tmp_path_factory, tmp_path):
    folder = folder_of(model, tmp_path_factory.getbasetemp())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    file = ""
    if name:
        tokenizer.chat_template = real_templates()[name]
        file = tmp_path / "template.jinja"
        file.write_text(tokenizer.chat_template)
    replies = ask_model(folder, [CHATS[chat] for chat in targets], file)
    for (chat, expected), reply in zip(targets.items(), replies, strict=True):
        apply = functools.partial(
            tokenizer.apply_chat_template, CHATS[chat]["messages"], CHATS[chat].get("tools")
        )
        assert reply.get("text") == apply(tokenize=False), reply
        assert reply["ids"] == apply(return_dict=False)
        assert runs_of_targets(tokenizer, reply) == expected


def marked_by_tags(tokenizer, source, chat):
    """The `assistant_masks` of `transformers` stop at the first token of a split character, and
    mark a token for an empty block. So this goes from its spans of text and its offsets."""
    [text], [spans] = chat_template_utils.render_jinja_template(
        [chat["messages"]],
        chat.get("tools"),
        chat_template=source,
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map,
    )
    offsets = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets
    return [any(max(a, begin) < min(b, end) for begin, end in spans) for a, b in offsets]


def is_left_out(error, messages, text):
    """Whether zerod says that the template drops something, and is right."""
    if match := re.search(r"leaves out message (\d+)", error):
        return messages[int(match[1]) - 1]["content"] not in text
    return "leaves out the call" in error and "rich" not in text


def test_every_real_template(tmp_path_factory, tmp_path):
    """The text is Jinja's, or both fail. zerod may refuse a chat, but marks nothing wrongly."""
    folder = folder_of("llama3", tmp_path_factory.getbasetemp())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    given = {"tools": None, "documents": None, **tokenizer.special_tokens_map}
    cases = list(itertools.product(real_templates().items(), CHATS.values()))
    requests = []
    for i, ((_, source), chat) in enumerate(cases):
        file = tmp_path / f"{i}.jinja"
        file.write_text(source)
        prompted = {"jinja": source, "variables": given | chat | {"add_generation_prompt": True}}
        requests += [prompted, {"model": folder, "template": file}, chat]
    replies = ask(*requests)

    wrong, refused = [], []
    for ((name, source), chat), (prompted, _, reply) in zip(
        cases, itertools.batched(replies, 3), strict=True
    ):

        def apply(source=source, chat=chat, **options):
            try:
                return tokenizer.apply_chat_template(
                    chat["messages"], chat.get("tools"), chat_template=source, **options
                )
            except Exception:  # A template may fail in any way that Python can.
                return None

        text = apply(tokenize=False)
        if prompted.get("text") != apply(tokenize=False, add_generation_prompt=True):
            wrong.append(f"{name}: the prompted text, {prompted}")
        elif "error" in reply:
            if text is not None and not is_left_out(reply["error"], chat["messages"], text):
                refused.append(f"{name}: {reply['error']}")
        elif reply["text"] != text:
            wrong.append(f"{name}: the text")
        elif "endgeneration" in source:
            if reply["targets"] != marked_by_tags(tokenizer, source, chat):
                wrong.append(f"{name}: the marked targets {runs_of_targets(tokenizer, reply)}")
        else:
            runs = runs_of_targets(tokenizer, reply)
            said = [m["content"] for m in chat["messages"] if m["role"] == "assistant"]
            ends = [content.split("</think>")[-1].strip() for content in said]
            if (
                len(runs) != len(ends)
                or any(end not in run for end, run in zip(ends, runs, strict=True))
                or any(word in "".join(runs) for word in ["Query", "Rules", "Sunny", "assistant"])
            ):
                wrong.append(f"{name}: the targets {runs}")
    print(f"{len(cases)} chats under {len(real_templates())} templates", *refused, sep="\n")
    assert not wrong, "\n".join(wrong)
    assert len(refused) < len(cases) / 50


def test_the_stored_cases_are_what_jinja_gives():
    stored = json.loads((Path(__file__).parents[1] / "fixtures/jinja_cases.json").read_text())

    def render(source):
        try:
            return chat_template_utils._compile_jinja_template(source).render(stored["variables"])
        except Exception:
            return None

    assert [[source, render(source)] for source, _ in stored["cases"]] == stored["cases"]
