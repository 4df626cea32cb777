"""Model folders with the tokenizer of each family, laid out as its makers publish it.

The hub's own are gated or large. The vocabularies here are Mistral's two real ones, which its
package ships, and SmolLM2's.
"""

import base64
import functools
import json
import shutil

from huggingface_hub import hf_hub_download
from text_driver import files_in
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from transformers.utils.sentencepiece_model_pb2_new import ModelProto

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MISTRAL_TOKENS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
TEKKEN_SIZE = 30_000  # Its most frequent tokens, which load much sooner than all.


def mistral_file(name):
    return files_in("mistral-common==1.13.1", "tokenizer.model.v1", "tekken_240911.json")[name]


def all_merges(vocab):
    """Every way to make each token of two others, as the converters of `transformers` list them."""
    pairs = ((token[:i], token[i:]) for token in vocab for i in range(1, len(token)))
    known = [(a, b) for a, b in pairs if a in vocab and b in vocab]
    return sorted(known, key=lambda p: (vocab[p[0] + p[1]], vocab[p[0]], vocab[p[1]]))


@functools.cache
def sentencepiece_vocabulary():
    pieces = ModelProto.FromString(mistral_file("tokenizer.model.v1")).pieces
    vocab = {piece.piece: i for i, piece in enumerate(pieces)}
    return vocab, all_merges(vocab)


@functools.cache
def tekken_vocabulary():
    tekken = json.loads(mistral_file("tekken_240911.json"))
    visible = [b for b in range(256) if 0x20 < b < 0x7F or (b > 0xA0 and b != 0xAD)]
    others = [b for b in range(256) if b not in visible]
    letters = {b: chr(b) for b in visible} | {b: chr(256 + i) for i, b in enumerate(others)}
    tokens = (base64.b64decode(entry["token_bytes"]) for entry in tekken["vocab"][:TEKKEN_SIZE])
    vocab = {"".join(letters[b] for b in token): i for i, token in enumerate(tokens)}
    return vocab, all_merges(vocab), tekken["config"]["pattern"]


def starting_with(tokenizer, token):
    ids = [(token, tokenizer.token_to_id(token))]
    return processors.TemplateProcessing(single=f"{token} $A", special_tokens=ids)


def sentencepiece(scheme=None, split=False, normalized=False, fallback=True, more=()):
    """Without a scheme, it has the older layout, of two normalizers."""
    vocab, merges = sentencepiece_vocabulary()
    model = models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=fallback)
    tokenizer = Tokenizer(model)
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    names = ["<unk>", "<s>", "</s>", *more]
    tokenizer.add_special_tokens([AddedToken(name, normalized=normalized) for name in names])
    tokenizer.post_processor = starting_with(tokenizer, "<s>")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return tokenizer


def byte_level(pattern, special, is_qwen=False):
    vocab, merges, own_pattern = tekken_vocabulary()
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=not is_qwen))
    split = pre.Split(Regex(pattern or own_pattern), "isolated")
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([split, spell])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    steps = [processors.ByteLevel(trim_offsets=False)]
    if is_qwen:
        tokenizer.normalizer = normalizers.NFC()
        words = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    else:
        steps.append(starting_with(tokenizer, special[0]))
    tokenizer.post_processor = processors.Sequence(steps)
    return tokenizer


def llama3():
    names = ["begin_of_text", "start_header_id", "end_header_id", "eot_id"]
    return byte_level(LLAMA3_PATTERN, [f"<|{name}|>" for name in names])


def qwen():
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return byte_level(LLAMA3_PATTERN.replace("{1,3}", ""), special, is_qwen=True)


AS_IT_IS = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
LLAMA = AS_IT_IS | {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "eos_token": "<|im_end|>"}
LLAMA3 = AS_IT_IS | {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
CHANGED = {
    "add_bos_token": False,
    "add_eos_token": True,
    "add_prefix_space": False,
    "pad_token": "<new>",
    "added_tokens_decoder": {
        "1": {"content": "<s>", "special": True, "rstrip": True},
        "2": {"content": "</s>", "special": True, "lstrip": True},
        "32000": {"content": "word", "single_word": True},
    },
}
# The model's type, tokenizer.json and tokenizer_config.json.
FAMILIES = {
    "llama2": ("llama", sentencepiece, LLAMA | {"legacy": False}),
    "llama2_legacy": ("llama", sentencepiece, LLAMA | {"legacy": True}),
    "llama2_changed": ("llama", sentencepiece, LLAMA | CHANGED),
    "normalized_tokens": ("llama", lambda: sentencepiece(normalized=True), AS_IT_IS),
    "no_fallback": ("llama", lambda: sentencepiece("always", True, fallback=False), AS_IT_IS),
    "mistral_v1": ("mistral", sentencepiece, LLAMA),
    "mistral_v3": ("mistral", lambda: sentencepiece("first", more=MISTRAL_TOKENS), LLAMA),
    "tekken": ("mistral", lambda: byte_level(None, ["<s>", "</s>", *MISTRAL_TOKENS]), AS_IT_IS),
    "llama3": ("llama", llama3, LLAMA3),
    "qwen": ("qwen3", qwen, QWEN),
}


@functools.cache
def folder_of(name, parent):
    """`name` is one of the families, or a model on the hub."""
    folder = parent / name.replace("/", "-")
    folder.mkdir()
    if name not in FAMILIES:
        for file in ["config.json", "tokenizer.json", "tokenizer_config.json"]:
            shutil.copy(hf_hub_download(name, file), folder / file)
        return folder
    model_type, make, settings = FAMILIES[name]
    make().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
