"""zerod's tokenizer gives the ids that Hugging Face's gives."""

import functools
import json
import random
import unicodedata

import pytest
from driver import run_driver
from families import FAMILIES, LLAMA3_PATTERN, SMOLLM, folder_of, sentencepiece
from huggingface_hub import hf_hub_download
from text_driver import ask_model
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

GPT2 = "distilbert/distilgpt2"
SAMPLES = [
    "",
    "Crème brûlée, naïve façade; cre\u0300me, Tiếng Việt, Å \u212b ﬁn, İstanbul ǅ ß",
    "東京は晴れ。\n今天天气很好，한국어 \u1112\u1161\u11ab ｶﾀｶﾅ。\n",
    "Привет, мир! مرحبا ١٢٣ שלום नमस्ते สวัสดี",
    "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 1️⃣",
    "def f(x):\n\tif x>=1e-3:\r\n        return {'a': [x**2]}  # it's\n\n\n",
    "I'LL we'Re don't 'ſ ’s 1234567 3.14159 ½ Ⅷ x²",
    "a<|endoftext|>b <|endoftext|> <|endoftext <|im_start|>user\n",
    "<s>a</s> b </s>c<s> [INST]d[/INST] <unk><new> <0x0A> ▁e▁ <think>\n<|eot_id|>\n\n/f",
    "a \n<left> <right> \u3000b word sword word_ word. caf\u00e9! cafe\u0301! <right>x",
    "\x00\x04\x1c\x1f\x7f\x85\xa0\xad \u180e\u180e \u2003\u200b\u2028\u2029\ufeff x",
    *(f"{' ' * n}a{' ' * n}\n{' ' * n}b{' ' * n}" for n in range(1, 40)),
    "ab" * 50_000,
    " " * 100_000 + "x",
]


def published(model):
    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))


def split_by(pattern, behavior="isolated", invert=False):
    """A published vocabulary behind the pipeline of a model that is gated or large."""
    tokenizer = published(GPT2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), behavior, invert),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def like_llama3():
    tokenizer = split_by(LLAMA3_PATTERN)
    tokenizer.model.ignore_merges = True
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 50256)]
    )
    return tokenizer


def like_qwen():
    tokenizer = split_by(LLAMA3_PATTERN.replace("{1,3}", ""))
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def with_every_option():
    tokenizer = published(GPT2)
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(".", "isolated"),
            pre_tokenizers.Digits(individual_digits=False),
            pre_tokenizers.ByteLevel(add_prefix_space=True),
        ]
    )
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("word", single_word=True),
            AddedToken("cafe\u0301!", normalized=True),
        ]
    )
    return tokenizer


TOKENIZERS = {
    "distilgpt2": lambda: published(GPT2),
    "smollm2": lambda: published(SMOLLM),
    "like_llama3": like_llama3,
    "like_qwen": like_qwen,
    "like_gpt4": lambda: split_by(LLAMA3_PATTERN, "removed", invert=True),
    "every_option": with_every_option,
    "prepend": sentencepiece,
    "metaspace": lambda: sentencepiece("first"),
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def model(request, tmp_path_factory):
    """A model folder with the tokenizer, and the tokenizer."""
    tokenizer = TOKENIZERS[request.param]()
    folder = tmp_path_factory.mktemp("model")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "gpt2", "vocab_size": 60_000, "eos_token_id": 7}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, tokenizer


def assert_none_differ(texts, ours, theirs):
    wrong = [ascii(text[:80]) for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]
    assert not wrong, f"{len(wrong)} of {len(texts)} differ, such as {wrong[:10]}"


def assert_same_ids(folder, texts):
    replies = ask_model(folder, [{"text": text} for text in texts])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    assert_none_differ(texts, [reply["ids"] for reply in replies], [e.ids for e in expected])


def characters(tokenizer):
    """Hugging Face normalizes with old tables, so there only characters that are older still."""
    return characters_in(unicodedata.ucd_3_2_0 if tokenizer.normalizer else unicodedata)


@functools.cache
def characters_in(tables):
    return [c for c in map(chr, range(0x110000)) if tables.category(c) not in ("Cn", "Co", "Cs")]


def random_texts(tokenizer, count):
    rng = random.Random(0)
    fragments = [sample for sample in SAMPLES if 0 < len(sample) < 90]
    anything = characters(tokenizer)

    def part():
        sample = rng.choice(fragments)
        start = rng.randrange(len(sample))
        return rng.choice([sample[start : start + rng.randint(1, 16)], rng.choice(anything), " "])

    return ["".join(part() for _ in range(rng.randint(1, 20))) for _ in range(count)]


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_published_files_as_they_are(name, tmp_path_factory):
    assert_same_ids(folder_of(name, tmp_path_factory.getbasetemp()), SAMPLES)


@pytest.mark.parametrize("name", [*FAMILIES, "openai-community/gpt2"])
def test_a_folder_gives_what_auto_tokenizer_gives(name, tmp_path_factory):
    folder = folder_of(name, tmp_path_factory.getbasetemp())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = SAMPLES + random_texts(tokenizer.backend_tokenizer, 2000)
    replies = ask_model(folder, [{"text": text} for text in texts])
    assert_none_differ(texts, [r["document"] for r in replies], tokenizer(texts)["input_ids"])
    plain = tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert_none_differ(texts, [r["ids"] for r in replies], plain)
    if name in ("llama3", "tekken"):  # These lose nothing and add nothing.
        assert_none_differ(texts, [r["decoded"] for r in replies], texts)


def test_accents_cjk_emoji_code_and_spaces(model):
    assert_same_ids(model[0], SAMPLES)


def test_random_unicode(model):
    assert_same_ids(model[0], random_texts(model[1], 10_000))


def test_every_character_is_in_the_same_class(model):
    texts = [f"{c}'s{c}{c}  {c}123{c}" for c in characters(model[1])]
    assert_same_ids(model[0], texts)


def test_a_file_read_in_pieces_equals_the_text_encoded_whole(model, tmp_path):
    folder, tokenizer = model
    text = "".join(random_texts(tokenizer, 50_000)).replace("\r", "").replace("\0", "")
    assert len(text.encode()) > 2 << 20
    (tmp_path / "data.txt").write_text(text, encoding="utf-8")
    rows = run_driver("rows", folder, tmp_path / "data.txt", tmp_path / "cache")
    ids = [int(word) for row in rows for word in row.partition("|")[0].split()]
    same = ids == [*tokenizer.encode(text).ids, 7]  # pytest would take minutes to show a diff.
    assert same
