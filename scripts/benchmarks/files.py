"""CPU time and peak memory of reading, encoding and writing, at a usual size and at ten times that.

    python scripts/benchmarks/files.py [ROWS]

Each measurement is a forked process, so its memory is what it adds to the imported package. Linux only.
"""

import csv
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import openpyxl

from hf_gpt1_lstm.batching.token_blocks import tokenize_corpus
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.readers.conll import read_sentences
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.data.sources import read_lines, read_parallel
from hf_gpt1_lstm.data.writers import write_records
from hf_gpt1_lstm.tokenization.templates import add_task_template, encode_with_template
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

FIELDS = [FieldSpec("text"), FieldSpec("label", "label")]
WORDS = ["".join(random.Random(seed).choices("abcdefghijklmnop", k=2 + seed % 7)) for seed in range(5000)]


def records(count: int) -> Iterator[dict[str, str]]:
    """Twenty words a row, about 120 characters, with a comma so that CSV quotes them."""
    rng = random.Random(0)
    return ({"text": "so, " + " ".join(rng.choices(WORDS, k=19)), "label": "ab"[n % 2]} for n in range(count))


def write_files(directory: Path, count: int) -> None:
    for name in ("a.csv", "a.jsonl", "a.json"):
        write_records(records(count), directory / name)
    texts = [record["text"] for record in records(count)]
    (directory / "a.txt").write_text("\n".join(texts))
    (directory / "a.conll").write_text("\n".join(text.replace(" ", "\tO\n") + "\tO\n" for text in texts))
    datasets.disable_progress_bars()
    datasets.Dataset.from_list(list(records(count))).to_parquet(directory / "a.parquet")
    book = openpyxl.Workbook()
    with (directory / "a.csv").open(newline="") as file:
        deque(map(book.active.append, csv.reader(file)), 0)
    book.save(directory / "a.xlsx")


def build_workloads(directory: Path, count: int, tokenizer: Any) -> dict[str, Callable[[], Any]]:
    text = directory / "a.txt"
    tables = ("a.csv", "a.jsonl", "a.json", "a.parquet", "a.xlsx")
    return {f"Read {name}": partial(read_rows, directory / name, FIELDS) for name in tables} | {
        "Read CoNLL": lambda: read_sentences(directory / "a.conll", with_tags=True),
        "Read two aligned files": lambda: read_parallel(f"{text},{text}", [FieldSpec("source"), FieldSpec("target")]),
        "Read and encode rows": lambda: encode_with_template(tokenizer, list(read_lines(text)), None, 512),
        "Read and encode a corpus": lambda: tokenize_corpus(read_lines(text), tokenizer, directory / "tokens"),
        "Write CSV": lambda: write_records(records(count), directory / "out.csv"),
        "Write JSON Lines": lambda: write_records(records(count), directory / "out.jsonl"),
    }


def measure(components: Callable[[], Any]) -> str:
    def child() -> None:
        start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        components()
        megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
        sender.send(f"{time.process_time() - start:.2f} s, {megabytes:.0f} MB")

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return receiver.recv() if process.exitcode == 0 else "failed"


def main(row_count: int) -> None:
    tokenizer = build_tokenizer([record["text"] for record in records(2000)], "bpe")
    add_task_template(tokenizer)
    table: dict[str, list[str]] = {}
    for count in (row_count, 10 * row_count):
        with tempfile.TemporaryDirectory() as name:
            measure(partial(write_files, Path(name), count))
            for label, components in build_workloads(Path(name), count, tokenizer).items():
                table.setdefault(label, []).append(measure(components))
    for label, cells in table.items():
        print("", label, *cells, "", sep=" | ")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
