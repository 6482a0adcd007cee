"""Measure how the time and memory of preparing a corpus grow with its size.

python scripts/benchmarks/corpus.py --text ptb.train.txt --megabytes 100 1000
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from hf_gpt1_lstm.batching.token_blocks import tokenize_corpus
from hf_gpt1_lstm.data.sources import read_lines
from hf_gpt1_lstm.tokenization.vocabularies import VOCABULARIES, build_tokenizer


@dataclass
class Lines:
    """A file's lines, read anew on each pass."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        return iter(read_lines(self.path))


def write_corpus(text: Path, megabytes: int, path: Path) -> None:
    """Repeat the text's lines until the file has the size asked for."""
    content = "".join(line + "\n" for line in read_lines(text)).encode()
    model_variants, rest = divmod(megabytes * 10**6, len(content))
    with path.open("wb") as file:
        file.writelines(content for _ in range(model_variants))
        file.write(content[: content.rfind(b"\n", 0, rest) + 1])


def get_peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(path: Path, vocabulary: str) -> str:
    imported = get_peak_megabytes()
    start, cpu_start = time.perf_counter(), time.process_time()
    tokenizer = build_tokenizer(Lines(path), vocabulary)
    built = time.perf_counter()
    stream = tokenize_corpus(Lines(path), tokenizer, path.with_suffix(".bin"))
    return (
        f"{len(tokenizer):,} entries in {built - start:.1f} s, "
        f"{len(stream) - 1:,} tokens in {time.perf_counter() - built:.1f} s, "
        f"{time.process_time() - cpu_start:.1f} CPU s in all, "
        f"peak memory {get_peak_megabytes():.0f} MB ({imported:.0f} MB after the imports)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a text file, repeated to make each corpus")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--vocabulary", choices=VOCABULARIES, default="auto")
    arguments = parser.parse_args()
    for megabytes in arguments.megabytes:
        # A new process for each size, because a process's peak memory never falls.
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as process:
            path = Path(directory) / "corpus.txt"
            write_corpus(arguments.text, megabytes, path)
            print(f"{megabytes} MB: {process.submit(measure, path, arguments.vocabulary).result()}", flush=True)


if __name__ == "__main__":
    main()
