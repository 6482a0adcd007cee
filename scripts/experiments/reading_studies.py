"""Surprisal against linguistic predictions (SyntaxGym) and against reading times (Natural Stories)."""

from collections import defaultdict
from collections.abc import Callable
from statistics import correlation, fmean

from hf_gpt1_lstm import InputError, score
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.readers.rows import read_rows

type Surprisals = dict[str, float]  # of one item's critical region, by condition
type Splits = dict[str, str]


def prefers_agreement(bits: Surprisals) -> bool:
    return all(bits[f"match_{number}"] < bits[f"mismatch_{number}"] for number in ("sing", "plural"))


def shows_garden_path(bits: Surprisals) -> bool:
    """The ambiguous sentence without a comma is the most surprising of the four."""
    return all(bits["ambig_nocomma"] > value for condition, value in bits.items() if condition != "ambig_nocomma")


# Each suite's critical region, and the criterion that an item must meet there.
SUITES: dict[str, tuple[str, Callable[[Surprisals], bool]]] = {
    "number_prep": ("6", prefers_agreement),
    "number_orc": ("7", prefers_agreement),
    "reflexive_prep_fem": ("7", prefers_agreement),
    "npz_ambig": ("5", shows_garden_path),
}


def measure_syntaxgym(model: str, splits: Splits) -> dict[str, float]:
    """Each suite's accuracy over its items."""
    suites: dict[str, dict[str, Surprisals]] = defaultdict(lambda: defaultdict(dict))
    for region in score(model, None, splits["test"], document_columns=["suite", "item", "condition"]):
        row = region.columns
        if row["suite"] not in SUITES:
            raise InputError(f"{splits['test']} has the suite {row['suite']!r}. Keep only: {', '.join(SUITES)}.")
        if row["region"] == SUITES[row["suite"]][0]:
            suites[row["suite"]][row["item"]][row["condition"]] = region.surprisal or 0.0
    return {name: fmean(map(SUITES[name][1], items.values())) for name, items in suites.items()}


def measure_natural_stories(model: str, splits: Splits) -> dict[str, float]:
    """The correlations of surprisal with mean reading time, over the words without an unknown token."""
    rows = read_rows(splits["reading_times"], [FieldSpec(name) for name in ("item", "zone", "meanItemRT")])
    times = {(item, zone): float(time) for item, zone, time in zip(*rows.values.values(), strict=True)}
    pairs = [
        (word.surprisal or 0.0, times[key])
        for word in score(model, None, splits["test"], document_columns="item")
        if (key := (word.columns["item"], word.columns["zone"])) in times and not word.unknown
    ]
    surprisals, reading_times = zip(*pairs, strict=True)
    return {
        "pearson": correlation(surprisals, reading_times),
        "spearman": correlation(surprisals, reading_times, method="ranked"),
        "mean_surprisal": fmean(surprisals),
        "words": len(pairs),
    }


STUDIES: dict[str, Callable[[str, Splits], dict[str, float]]] = {
    "syntaxgym": measure_syntaxgym,
    "natural-stories": measure_natural_stories,
}
