"""Generating and scoring with GPT-1 at each precision, against transformers, CTranslate2 and minicons."""

import os
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np

from hf_gpt1_lstm.inference.forward_passes import compute_sequence_logprobs
from hf_gpt1_lstm.inference.scoring import get_start_token_id
from hf_gpt1_lstm.tasks.registry import Precision, load_task_model

from ..checks import check_equal_logprobs, format_logprob_error
from ..context import STORIES, BenchmarkContext, count_matrix_weights
from ..harness import CheckError, Measurements, Row, Side
from ..sides import ct2, ours, upstream

PRECISIONS = get_args(Precision)


@cache
def load_reference_model(name: str, temporary_directory: Path) -> tuple[Any, Any, Path]:
    """The fp32 model, its tokenizer, and a directory of both for the sides."""
    _, model, tokenizer = load_task_model(name, device="cpu")
    model.save_pretrained(temporary_directory / "gpt1")
    tokenizer.save_pretrained(temporary_directory / "gpt1")
    return model, tokenizer, temporary_directory / "gpt1"


def build_implementations(
    context: BenchmarkContext, precisions: Sequence[str], our_workload: partial, ct2_workload: partial
) -> list[Side]:
    """Ours, and CTranslate2 if it is installed, at those of the precisions `kinds` that each has."""
    model, _, directory = load_reference_model(context.model, context.temporary_directory)
    sides = [
        Side(f"ours {p}", partial(our_workload, directory=directory, precision=p), p)
        for p in precisions
        if p in PRECISIONS
    ]
    for precision in (p for p in precisions if p in ct2.TYPES and find_spec("ctranslate2")):
        if not (converted := context.temporary_directory / f"ct2-{precision}").exists():
            converted.mkdir()
            ct2.convert(model, precision, converted)
        sides.append(Side(f"CTranslate2 {precision}", partial(ct2_workload, directory=converted), precision))
    return sides


def _read_stories(context: BenchmarkContext) -> tuple[list[str], list[tuple[str, ...]]]:
    """Each story's four sentences, and its two endings."""
    sentences = zip(*(context.read_column(STORIES, f"InputSentence{n}") for n in (1, 2, 3, 4)), strict=True)
    endings = zip(*(context.read_column(STORIES, f"RandomFifthSentenceQuiz{n}") for n in (1, 2)), strict=True)
    return list(map(" ".join, sentences)), list(endings)


def build_generation_case(context: BenchmarkContext, size: int) -> Row:
    model, tokenizer, directory = load_reference_model(context.model, context.temporary_directory)
    length, count = context.select_size(31, 8), context.select_size(64, 6)
    prompts = [ids[:length] for ids in tokenizer(_read_stories(context)[0])["input_ids"] if len(ids) >= length][:size]
    workload: dict[str, Any] = {"prompts": prompts, "count": count, "repeats": context.repeats}
    sides = build_implementations(
        context, ("fp32", "bf16", "int8"), partial(ours.generate, **workload), partial(ct2.generate, **workload)
    )
    if size == 1:  # with no cache, a batch would take the upstream class minutes
        sides.append(Side("upstream", partial(upstream.generate, directory=directory, **workload)))

    def check(measurements: Measurements) -> dict[str, str]:
        """Each side's log-probability of its own tokens, against fp32's of the same ones read in a single pass."""
        notes = {}
        for side in sides:
            tokens, logprobs = measurements[side.name]["tokens"], measurements[side.name]["logprobs"]
            if {len(row) for row in tokens} != {count}:
                raise CheckError(f"{side.name} did not write {count} tokens in each row")
            equal = np.equal(tokens, measurements["ours fp32"]["tokens"]).mean()
            if side.precision == "fp32" and equal < 0.9:  # rounding may break a near tie in some row
                raise CheckError(f"{side.name} wrote other tokens")
            rows = [(prompt + row, length) for prompt, row in zip(prompts, tokens, strict=True)]
            exact = [float(values.sum()) for values in compute_sequence_logprobs(model, rows, None)]
            notes[side.name] = f"{equal:.0%} of tokens equal; {format_logprob_error(side.name, logprobs, exact)}"
        return notes

    layers, head = count_matrix_weights(model)
    targets, best = ((1, 2), "int8") if size == 1 else ((2, 1.3), "bf16")
    ratios = [("ours fp32", "upstream", 8), ("ours fp32", "CTranslate2 fp32", targets[0])]
    return Row(
        f"{count} greedy tokens after a prompt of {length}, in a batch of {size}, through `generate`",
        sides,
        check,
        [*ratios, *((f"ours {p}", "CTranslate2 int8", targets[1] if p == best else None) for p in ("bf16", "int8"))],
        (size * count, "tokens/s"),
        [
            (2 * size * (length * layers + head), layers + head),
            (2 * size * (count - 1) * (layers + head), (count - 1) * (layers + head)),
        ],
    )


def count_distinct_prefixes(rows: list[list[int]]) -> int:
    return sum(len(row) - len(os.path.commonprefix([before, row])) for before, row in pairwise([[], *sorted(rows)]))


def _build_scoring_fields(
    context: BenchmarkContext, texts: list[str], precisions: Sequence[str], repeats: int, minicons: bool = False
) -> Any:
    """The fields of a row that scores `texts`. Ours tokenizes them in its time, and the peers are given ids."""
    model, tokenizer, directory = load_reference_model(context.model, context.temporary_directory)
    rows = [[get_start_token_id(tokenizer), *ids] for ids in tokenizer(texts, add_special_tokens=False)["input_ids"]]
    our_workload, ct2_workload = (
        partial(ours.score, texts=texts, repeats=repeats),
        partial(ct2.score, ids=rows, repeats=repeats),
    )
    sides = build_implementations(context, precisions, our_workload, ct2_workload)
    if minicons and find_spec("minicons"):
        sides.append(
            Side("minicons", partial(upstream.minicons, directory=directory, rows=rows, repeats=repeats), tuned=True)
        )
    read = [row[:-1] for row in rows]
    demand = [(2 * count_distinct_prefixes(read) * sum(count_matrix_weights(model)), 0)]
    return {"sides": sides, "rate": (sum(map(len, read)), "tokens/s"), "demand": demand}


def sentences(context: BenchmarkContext) -> Row:
    texts = context.read_column("glue/MRPC/train.tsv", "#1 String")[: context.select_size(96, 10)]
    ratios = [("ours fp32", "minicons", 2.5), ("ours fp32", "CTranslate2 fp32", 1.3)]
    return Row(
        f"the log-probabilities of {len(texts)} unrelated news sentences, through `score`",
        check=check_equal_logprobs,
        ratios=[*ratios, ("ours int8", "CTranslate2 int8", None)],
        **_build_scoring_fields(context, texts, ("fp32", "bf16", "int8"), context.repeats, minicons=True),
    )


def build_n_best_case(context: BenchmarkContext) -> Row:
    (stories, endings), count = _read_stories(context), context.select_size(8, 2)
    texts = [f"{stories[n]} {ending}" for n in range(count) for pair in endings[4 * n :][:4] for ending in pair]
    return Row(
        f"{count} lists of 8 texts that share four sentences and differ in the fifth, through `score`",
        check=check_equal_logprobs,
        ratios=[("ours fp32", "CTranslate2 fp32", 3)],
        **_build_scoring_fields(context, texts, ["fp32"], context.repeats),
    )


def build_zero_shot_case(context: BenchmarkContext) -> Row:
    """Task accuracy at each precision: the ending with the higher mean log-probability of a token wins."""
    (stories, endings), count = _read_stories(context), context.select_size(context.stories, 6)
    answers = np.array(context.read_column(STORIES, "AnswerRightEnding")[:count], dtype=int) - 1
    texts = [f"{stories[n]} {ending}".strip() for n in range(len(answers)) for ending in ("", *endings[n])]
    lengths = np.reshape(
        [len(ids) for ids in load_reference_model(context.model, context.temporary_directory)[1](texts)["input_ids"]],
        (-1, 3),
    )

    def choices(result: dict[str, Any]) -> np.ndarray:
        logprobs = np.reshape(result["logprobs"], (-1, 3))
        return ((logprobs[:, 1:] - logprobs[:, :1]) / (lengths[:, 1:] - lengths[:, :1])).argmax(axis=1)

    def check(measurements: Measurements) -> dict[str, str]:
        errors, exact = check_equal_logprobs(measurements), choices(measurements["ours fp32"])
        return {
            name: f"accuracy {np.mean(choices(result) == answers):.1%}, "
            f"{np.sum(choices(result) != exact)} answers changed; {errors[name]}"
            for name, result in measurements.items()
        }

    fields = _build_scoring_fields(context, texts, ("fp32", "bf16", "int8"), 1)
    fields["sides"] = [side for side in fields["sides"] if side.name != "CTranslate2 fp32"]
    return Row(f"zero-shot accuracy on {len(answers)} Story Cloze stories, through `score`", check=check, **fields)
