"""Files that pyarrow and Python's own writers make must give the rows of their JSON Lines."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from driver import run_driver
from tokenizers import ByteLevelBPETokenizer

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["a b ab ba"], 260, 1, False, ["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"model_type": "gpt2", "eos_token_id": 0}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def make_rows(shape):
    generator = random.Random(0)

    def text():
        middle = generator.choices([*"ab,;\"'\\\n\t é😀{]", '""'], k=generator.randrange(40))
        return "".join([generator.choice('a"'), *middle, "b"])

    def chat():
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1.5, "y": True}}}
        extra = generator.choice([{}, {"tool_calls": [call]}])
        return [
            {"role": "user", "content": text()},
            {"role": "assistant", "content": text()} | extra,
        ]

    make = {
        "text": lambda: {"text": text()},
        "completion": lambda: {"prompt": text(), "id": 7, "completion": text()},
        "chat": lambda: {"meta": {"a": [1], "b": None}, "messages": chat()},
        "ids": lambda: {"input_ids": generator.choices(range(200), k=generator.randrange(2, 9))},
    }[shape]
    return [make() for _ in range(1000)]


def examples(model, file):
    return run_driver("rows", model, file, file.with_name("cache"))


def expected(model, folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lines = examples(model, folder / "rows.jsonl")
    assert len(lines) == len(rows)
    return lines


@pytest.mark.parametrize("shape", ["text", "completion", "chat", "ids"])
def test_every_container_gives_the_same_rows(model, tmp_path, shape):
    rows = make_rows(shape)
    files = []
    for codec in ["none", "snappy", "zstd", "gzip", "lz4", "brotli"]:
        files.append(tmp_path / f"{codec}.parquet")
        pq.write_table(pa.Table.from_pylist(rows), files[-1], 300, compression=codec)
    for name, dialect, encoding in [
        ("a.csv", "excel", "utf-8-sig"),
        ("a.tsv", "excel-tab", "utf-16"),
    ]:
        files.append(tmp_path / name)
        with files[-1].open("w", encoding=encoding, newline="") as stream:
            writer = csv.DictWriter(stream, list(rows[0]), dialect=dialect)
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()}
                )
    for name, indent in [("flat.json", None), ("indented.json", 2)]:
        content = json.dumps(rows, indent=indent, ensure_ascii=False).encode()
        files += [tmp_path / name, tmp_path / f"{name}.gz", tmp_path / f"{name}.zst"]
        files[-3].write_bytes(content)
        files[-2].write_bytes(gzip.compress(content))
        files[-1].write_bytes(pa.compress(content, "zstd", asbytes=True))
    wanted = expected(model, tmp_path, rows)
    for file in files:
        assert examples(model, file) == wanted, file.name


@pytest.mark.parametrize(
    ("shape", "column", "kind"),
    [
        ("text", "text", pa.large_string()),
        ("text", "text", pa.string_view()),
        ("text", "text", pa.binary()),
        ("text", "text", pa.dictionary(pa.int32(), pa.string())),
        ("ids", "input_ids", pa.large_list(pa.uint16())),
        ("ids", "input_ids", pa.list_(pa.float32())),
    ],
)
def test_a_parquet_columns_type_does_not_matter(model, tmp_path, shape, column, kind):
    rows = make_rows(shape)
    table = pa.table({column: pa.array([row[column] for row in rows], kind)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert examples(model, tmp_path / "a.parquet") == expected(model, tmp_path, rows)
