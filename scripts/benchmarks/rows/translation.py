"""Multi30k German to English, against Joey NMT with the same data and vocabulary."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sacrebleu import corpus_bleu

from hf_gpt1_lstm import load_tokenizer
from hf_gpt1_lstm.data.sources import read_lines

from ..context import BenchmarkContext
from ..harness import CheckError, Measurements, Row, Side
from ..sides import joey, ours

Pairs = Sequence[tuple[str, str]]


def _files(context: BenchmarkContext, part: str) -> list[str]:
    return [context.find_file(f"multi30k/{part}.{language}") for language in ("de", "en")]


def _pairs(context: BenchmarkContext, part: str) -> list[tuple[str, str]]:
    sources, targets = (list(read_lines(file)) for file in _files(context, part))
    return [(" ".join(a.split()), " ".join(b.split())) for a, b in zip(sources, targets, strict=True)]


def _write_ids(pairs: Pairs, tokenizer: Any, stem: Path) -> None:
    for language, texts in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
        rows = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        stem.with_suffix(f".{language}").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def _bleu(translations: Sequence[str], pairs: Pairs) -> float:
    return corpus_bleu(translations, [[target for _, target in pairs]]).score


def _joey(context: BenchmarkContext, workload: partial) -> list[Side]:
    return [Side("Joey NMT", workload, tuned=True, python=context.joey_python)] if context.joey_python else []


def build_bleu_case(context: BenchmarkContext) -> Row:
    files, valid, directory = (
        [",".join(_files(context, p)) for p in ("train", "val")],
        _pairs(context, "val"),
        context.cache_directory,
    )
    components, _, _ = context.prepare_training("translation", "lstm", files[0], files[1], **context.translation)
    shutil.rmtree(directory / "joey", ignore_errors=True)
    (directory / "joey").mkdir(parents=True)
    (directory / "joey/vocabulary.txt").write_text(
        "".join(f"{token}\n" for token in range(components.model.config.vocab_size))
    )
    components.tokenizer.save_pretrained(directory / "joey/tokenizer")
    for part in ("train", "val"):
        _write_ids(_pairs(context, part), components.tokenizer, directory / "joey" / part)
    workload = partial(
        ours.train, task="translation", files=files, out=directory / "ours", settings=context.translation
    )

    def check(measurements: Measurements) -> dict[str, str]:
        scores = {"ours": (measurements["ours"]["valid"]["bleu"], components.model.num_parameters())}
        if peer := measurements.get("Joey NMT"):
            scores["Joey NMT"] = _bleu(components.tokenizer.batch_decode(peer["tokens"]), valid), peer["parameters"]
            if scores["ours"][0] < scores["Joey NMT"][0]:
                raise CheckError(f"our BLEU is {scores['ours'][0]:.1f}, and the peer's {scores['Joey NMT'][0]:.1f}")
        return {name: f"BLEU {bleu:.1f}, {count / 1e6:.1f}M parameters" for name, (bleu, count) in scores.items()}

    return Row(
        f"time to at least the greedy Multi30k validation BLEU that Joey NMT has after {context.joey_minutes:g} "
        f"minutes of updates. Ours is a whole `train translation` with {context.format_flags(context.translation)}",
        [
            Side("ours", workload, context.fast_precision),
            *_joey(context, partial(joey.train, directory=directory / "joey", seconds=60 * context.joey_minutes)),
        ],
        check,
        [("ours", "Joey NMT", 3)],
    )


def build_beam_search_case(context: BenchmarkContext) -> Row:
    if not (context.cache_directory / "ours/config.json").exists():
        raise FileNotFoundError(f"{context.cache_directory} has no models. Run the row `translation` first.")
    tokenizer = load_tokenizer(context.cache_directory / "joey/tokenizer")
    pairs = sorted(
        _pairs(context, "val")[: context.select_size(256, 4)], key=lambda pair: len(pair[0])
    )  # for Joey's batches
    _write_ids(pairs, tokenizer, context.cache_directory / "joey/sample")
    options: dict[str, Any] = {"beams": 5, "repeats": context.repeats}
    workload = partial(
        ours.translate, directory=context.cache_directory / "ours", sources=[source for source, _ in pairs], **options
    )

    def check(measurements: Measurements) -> dict[str, str]:
        """The models differ, so their outputs can only be alike in quality and length."""
        outputs = {
            name: f.get("translations") or tokenizer.batch_decode(f["tokens"]) for name, f in measurements.items()
        }
        return {
            name: f"BLEU {_bleu(texts, pairs):.1f}, {len(' '.join(texts).split()):,} words"
            for name, texts in outputs.items()
        }

    return Row(
        f"{len(pairs)} Multi30k sentences with 5 beams in fp32, by the models that the row `translation` trained",
        [
            Side("ours", workload),
            *_joey(context, partial(joey.translate, directory=context.cache_directory / "joey", **options)),
        ],
        check,
        [("ours", "Joey NMT", 2)],
        (len(pairs), "sentences/s"),
    )
