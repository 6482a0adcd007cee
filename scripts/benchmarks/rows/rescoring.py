"""Rescoring a recognizer's n-best lists with GPT-1, against CTranslate2 and minicons."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, islice
from typing import Any

import numpy as np

from hf_gpt1_lstm.data.nbest import open_nbest_lists
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.inference.rescoring import DEFAULT_LM_WEIGHT, FORMAT_SAMPLE_SIZE
from hf_gpt1_lstm.inference.transcript_formats import TranscriptEncoder

from ..checks import format_logprob_error
from ..context import NBEST_LISTS, BenchmarkContext
from ..harness import CheckError, Measurements, Row, Side
from ..sides import ct2, ours, upstream
from .gpt1_inference import build_implementations, count_distinct_prefixes, load_reference_model


def build_rescoring_case(context: BenchmarkContext, use_context: bool) -> Row:
    """Ours is a whole `rescore_nbest`. The peers score the same ids for a sample, and their time is scaled to all."""
    model, tokenizer, directory = load_reference_model(context.model, context.temporary_directory)
    with open_nbest_lists(DataSource(context.find_file(NBEST_LISTS))) as lists:
        utterances = list(islice(lists, 120))
    texts = [[hypothesis.text for hypothesis in utterance.hypotheses] for utterance in utterances]
    encoder = TranscriptEncoder(model, tokenizer)
    transcript_format = encoder.select_format([row[0] for row in texts[:FORMAT_SAMPLE_SIZE]], use_context)
    sequences, _ = encoder.encode_lists(texts, transcript_format, [])
    starts, stride = [0, *accumulate(map(len, texts))], context.select_size(60 if use_context else 8, 2)
    sample = {index: sequences[starts[index] : starts[index + 1]] for index in range(stride // 2, len(texts), stride)}
    sample_ids = [ids for windows in sample.values() for ids, _ in windows]
    inputs = [ids[:-1] for ids, _ in sequences]
    token_count = sum(map(len, inputs))
    scale = token_count / sum(len(ids) - 1 for ids in sample_ids)

    rows = [(u.id, hypothesis.text, hypothesis.score) for u in utterances for hypothesis in u.hypotheses]
    options: dict[str, Any] = {"lm_weight": DEFAULT_LM_WEIGHT, "context": use_context}
    our_workload = partial(ours.rescore, rows=rows, repeats=context.repeats, **options)
    ct2_workload = partial(ct2.score, ids=sample_ids, repeats=context.repeats)
    our_side, *peers = build_implementations(context, ["fp32"], our_workload, ct2_workload)
    if find_spec("minicons"):
        workload = partial(upstream.minicons, directory=directory, rows=sample_ids, repeats=context.repeats)
        peers.append(Side("minicons", workload, tuned=True))

    def check(measurements: Measurements) -> dict[str, str]:
        """A peer's scores select the same hypotheses, with the same log-probabilities."""
        records, notes = measurements[our_side.name]["records"], {}
        for peer in peers:
            token_logprobs, selected = iter(measurements[peer.name]["token_logprobs"]), []
            for index, windows in sample.items():
                logprobs = np.array([sum(next(token_logprobs)[length - 1 :]) for _, length in windows])
                totals = [h.score for h in utterances[index].hypotheses] + DEFAULT_LM_WEIGHT * logprobs
                if totals.argmax() + 1 != records[index]["rank"]:
                    raise CheckError(f"{peer.name} selects another hypothesis of {utterances[index].id}")
                selected.append(logprobs[totals.argmax()])
            error = format_logprob_error(peer.name, selected, [records[index]["logprob"] for index in sample])
            notes[peer.name] = f"the same selections; {error}"
        return notes

    targets = {"CTranslate2 fp32": 4, "minicons": 5}
    return Row(
        f"{len(texts)} LibriSpeech n-best lists {'after their' if use_context else 'without'} context, through "
        f"`rescore_nbest`: {token_count:,} tokens in {count_distinct_prefixes(inputs):,} distinct prefixes. "
        f"A peer's time is scaled by tokens from {len(sample)} evenly spaced lists",
        [our_side, *(replace(peer, scale=scale) for peer in peers)],
        check,
        [(our_side.name, name, target) for name, target in targets.items()],
        (len(rows), "hypotheses/s"),
    )
