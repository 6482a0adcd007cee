"""Span tags: B-X begins a span of type X, I-X continues it, E-X ends it, S-X is a whole span, and O is outside any.

BILOU writes L and U for E and S, and BMES writes M for I.
"""

import re
from collections.abc import Sequence

import numpy as np

SPAN_TAG = re.compile(r"[BIESLUM]([-_].+)?|O", re.IGNORECASE)
POSITIONS = {"L": "E", "U": "S", "M": "I"}
INVALID_SCORE = -1e9  # finite, so that a sentence without a valid sequence still gets its best tags


def get_position(tag: str) -> str:
    """B, I, E, S or O."""
    return POSITIONS.get(tag[0].upper(), tag[0].upper())


def has_span_tags(names: Sequence[str]) -> bool:
    return all(map(SPAN_TAG.fullmatch, names)) and any(name[0] in "BIbi" or name[:2] in ("S-", "U-") for name in names)


def extract_spans(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, first word, last word). As in conlleval, an I- that continues nothing begins a span."""
    spans: list[tuple[str, int, int]] = []
    for index, (previous_tag, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
        if get_position(tag) in "IE" and get_position(previous_tag) in "BI" and previous_tag[2:] == tag[2:]:
            spans[-1] = (*spans[-1][:2], index)
        elif tag.upper() != "O":
            spans.append((tag[2:], index, index))
    return set(spans)


def infer_constraints(sentences: Sequence[Sequence[str]]) -> dict[str, bool]:
    """The rules that 90% of the spans follow. In IOB1 a span may begin with I-, and in BIO none ends with E-."""
    bounds = [(tags[first], tags[last]) for tags in sentences for _, first, last in extract_spans(tags)]
    return {
        "spans_begin_with_b": sum(get_position(first) == "I" for first, _ in bounds) < len(bounds) / 10,
        "spans_end_with_e": sum(get_position(last) in "BI" for _, last in bounds) < len(bounds) / 10,
    }


def get_continuation_tags(names: Sequence[str]) -> list[int]:
    """For each tag, the tag of its word's later tokens: I-X for B-X, otherwise itself."""
    inside_names = ["I" + name[1:] if re.fullmatch("B(-.+)?", name) else name for name in names]
    return [names.index(name) if name in names else index for index, name in enumerate(inside_names)]


def get_gap_tags(names: Sequence[str]) -> list[int]:
    """For each tag, the tag of a space before its word: O, unless the word continues a span."""
    outside_index = names.index("O")
    return [index if get_position(name) in "IE" else outside_index for index, name in enumerate(names)]


def decode_valid_tags(logprobs: np.ndarray, names: Sequence[str], must_end: bool = False) -> list[int]:
    """The most probable tags for (words, tags) in which each I-X or E-X follows B-X or I-X, by Viterbi's algorithm.

    With `must_end`, each B-X or I-X is also followed by I-X or E-X.
    """
    types, positions = np.array([name[2:] for name in names]), list(map(get_position, names))
    is_inside, is_open = np.isin(positions, ["I", "E"]), np.isin(positions, ["B", "I"])
    continues = is_open[:, None] & is_inside & (types[:, None] == types)  # (previous tag, tag)
    penalty = INVALID_SCORE * (~continues & (is_inside | (must_end & is_open[:, None])))
    scores, backpointers = logprobs[0] + INVALID_SCORE * is_inside, []
    for word_logprobs in logprobs[1:]:
        paths = scores[:, None] + penalty
        backpointers.append(paths.argmax(axis=0))
        scores = paths.max(axis=0) + word_logprobs
    tags = [int((scores + INVALID_SCORE * (must_end & is_open)).argmax())]
    for pointers in reversed(backpointers):
        tags.append(int(pointers[tags[-1]]))
    return tags[::-1]
