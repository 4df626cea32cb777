"""Times the making of a token cache beside Hugging Face's tokenizers, at two sizes of data."""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workload import cpu_name

VOCABULARY = 32000
ROW_TOKENS = 2048
END = "<|endoftext|>"
BATCH = 1000  # That of datasets.map().


@dataclass(frozen=True)
class Result:
    seconds: float
    rows: int
    tokens: int
    threads: int
    peak_rss_bytes: int


class Writer:
    """Makes up documents. As in a language, a few words are common and most are rare."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        syllables = [a + b for a in ["", *"bcdfghklmnprstvw", "th", "st"] for b in "aeiouyé"]
        self.words = [
            "".join(
                self.random.choices(syllables, k=self.random.randint(1, rank.bit_length() // 4 + 1))
            )
            for rank in range(1, 500_000)
        ]
        self.weights = list(itertools.accumulate(1 / (1 + i) for i in range(len(self.words))))

    def sentence(self) -> str:
        count = self.random.randint(4, 24)
        words = self.random.choices(self.words, cum_weights=self.weights, k=count)
        end = self.random.choice([". ", ". ", ", ", "?\n", f" {self.random.randrange(3000)}. "])
        return " ".join(words).capitalize() + end

    def write(self, file: Path, megabytes: float) -> None:
        with file.open("w", encoding="utf-8") as rows:
            while rows.tell() < megabytes * 1e6:
                text = "".join(self.sentence() for _ in range(self.random.randint(1, 25)))
                print(json.dumps({"text": text}, ensure_ascii=False), file=rows)


def read_texts(file: Path) -> list[str]:
    with file.open(encoding="utf-8") as rows:
        return [json.loads(line)["text"] for line in rows]


def write_model(folder: Path, texts: list[str]) -> None:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, special_tokens=[END], show_progress=False)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"vocab_size": VOCABULARY, "n_positions": ROW_TOKENS, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"} | config))


def run_zerod(model: Path, data: Path) -> Result:
    """All of it: starting, loading the tokenizer, reading, packing, and writing the cache."""
    driver = Path(os.environ["ZEROD"]).with_name("crosscheck_driver")
    cache = data.with_name("cache")
    start = time.perf_counter()
    output = subprocess.check_output([driver, "count", model, data, cache], text=True)
    seconds = time.perf_counter() - start
    cache.unlink()
    return Result(seconds, *map(int, output.split()))


def run_peer(model: Path, method: str, texts: list[str]) -> tuple[float, int]:
    """Only the encoding, of texts that are in memory. Returns the seconds and the tokens."""
    from tokenizers import Tokenizer

    encode = getattr(Tokenizer.from_file(str(model / "tokenizer.json")), method)
    start = time.perf_counter()
    tokens = sum(sum(map(len, encode(texts[i : i + BATCH]))) for i in range(0, len(texts), BATCH))
    return time.perf_counter() - start, tokens


def median_of(runs: int, run: Callable[[], Result]) -> Result:
    return sorted((run() for _ in range(runs)), key=lambda result: result.seconds)[runs // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20, help="of the smaller data")
    parser.add_argument("--runs", type=int, default=3, help="of each, for the median")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="zerod-bench-") as name:
        model, small, large = (Path(name) / part for part in ("model", "1x.jsonl", "10x.jsonl"))
        writer = Writer()
        writer.write(small, options.megabytes)
        writer.write(large, 10 * options.megabytes)
        texts = read_texts(small)
        write_model(model, texts)

        once = median_of(options.runs, lambda: run_zerod(model, small))
        tenfold = median_of(options.runs, lambda: run_zerod(model, large))
        print(f"{len(texts)} rows of text, {once.tokens} tokens, {once.threads} cores", end="")
        print(f" of {cpu_name()}\n")
        print("| | MB | seconds | × zerod | peak RSS, MiB |\n|---|---|---|---|---|")
        for times, result in ((1, once), (10, tenfold)):
            print(
                f"| zerod | {times * options.megabytes:g} | {result.seconds:.2f}"
                f" | {result.seconds / once.seconds:.2f} | {result.peak_rss_bytes / 2**20:.1f} |"
            )
        for method in ("encode_batch", "encode_batch_fast"):
            runs = [run_peer(model, method, texts) for _ in range(options.runs)]
            seconds = statistics.median(seconds for seconds, _ in runs)
            print(
                f"| tokenizers, `{method}` | {options.megabytes:g} | {seconds:.2f}"
                f" | {seconds / once.seconds:.2f} | |"
            )
            # zerod ends each text with a token.
            if runs[0][1] + len(texts) != once.tokens:
                sys.exit("The two made different numbers of tokens: the ratio means nothing.")
    print(f"\nThe packed rows are {once.tokens / (once.rows * ROW_TOKENS):.1%} full.")


if __name__ == "__main__":
    main()
