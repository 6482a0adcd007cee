"""Metrics for generated text: BLEU, chrF, ROUGE and CIDEr-D. Each prediction has one or more references."""

import math
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

import regex
import sacrebleu

from hf_gpt1_lstm.metrics import LocalMetric
from hf_gpt1_lstm.tokenization.encoding import LETTER, UNSPACED
from hf_gpt1_lstm.utils.global_state import suppress_warnings

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")
CIDER_NGRAM_ORDERS = (1, 2, 3, 4)
CIDER_LENGTH_SIGMA = 6.0

# Penn Treebank tokens without punctuation. In unspaced scripts, each character is a token.
_CLITIC = rf"(?:n't|'(?:s|d|m|re|ll|ve))(?!{LETTER})"
_PART = rf"(?:(?!{_CLITIC}){LETTER})+"
_TOKEN = regex.compile(rf"{_CLITIC}|{_PART}(?:(?:[-/]|(?!{_CLITIC})'|(?<=\d)[.,:](?=\d)){_PART})*|[{UNSPACED}&#$%]")

NGram = tuple[str, ...]


class TranslationQuality(LocalMetric):
    """Cased corpus BLEU and chrF, from 0 to 100."""

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        bleu = _compute_bleu(predictions, references, tokenize=select_bleu_tokenizer([*chain(*references)]))
        return {"bleu": bleu, "chrf": sacrebleu.corpus_chrf(predictions, _transpose_references(references)).score}


def select_bleu_tokenizer(references: Sequence[str]) -> str:
    """The name of sacreBLEU's tokenizer for this language. Japanese and Thai are split into characters."""
    text = "".join("".join(references).split())
    unspaced = "".join(regex.findall(f"[{UNSPACED}]+", text))
    if len(unspaced) <= 0.3 * len(text):
        return "13a"
    return "zh" if len(regex.findall(r"\p{Han}", unspaced)) > 0.9 * len(unspaced) else "char"


def _compute_bleu(predictions: list[str], references: list[list[str]], **options: Any) -> float:
    # `force` only suppresses a warning about text that looks tokenized.
    return sacrebleu.corpus_bleu(predictions, _transpose_references(references), force=True, **options).score


def _transpose_references(references: list[list[str]]) -> Any:
    """sacreBLEU takes the n-th references of all rows together, with None where a row has fewer."""
    return list(zip_longest(*references))


class MultilingualRougeTokenizer:
    """Equals rouge-score's tokenizer on ASCII text. That one drops all other letters, so Chinese would score 0."""

    WORD = regex.compile(rf"[{UNSPACED}]|(?:{LETTER})+")

    def tokenize(self, text: str) -> list[str]:
        return self.WORD.findall(text.lower())


class Rouge(LocalMetric):
    """The mean F-measure against each summary's best reference, from 0 to 100, without stemming."""

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        with suppress_warnings():  # it imports nltk, which is slow and adds warning filters
            from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(ROUGE_TYPES, tokenizer=MultilingualRougeTokenizer())
        scores = list(map(scorer.score_multi, references, predictions, strict=True))
        return {name: 100 * statistics.fmean(score[name].fmeasure for score in scores) for name in ROUGE_TYPES}


class CaptionQuality(LocalMetric):
    """Unsmoothed BLEU-4, from 0 to 100, and CIDEr-D."""

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        predictions = list(map(tokenize_caption, predictions))
        references = [list(map(tokenize_caption, captions)) for captions in references]
        bleu = _compute_bleu(predictions, references, tokenize="none", smooth_method="none")
        return {"bleu": bleu, "cider": compute_cider(predictions, references)}


def tokenize_caption(caption: str) -> str:
    """Return the lowercased tokens, separated by spaces."""
    return " ".join(_TOKEN.findall(unicodedata.normalize("NFC", caption).lower().replace("’", "'")))


def compute_cider(predictions: list[str], references: list[list[str]]) -> float:
    """Vedantam et al. (2015), section 8: the clipped cosine of tf-idf weighted n-grams, with a length penalty."""
    document_frequencies: Counter[NGram] = Counter()
    for captions in references:
        document_frequencies.update({*chain(*(counts for caption in captions for counts in _count_ngrams(caption)))})

    def compute_tf_idf(counts: Counter[NGram]) -> dict[NGram, float]:
        return {gram: n * math.log(len(references) / max(document_frequencies[gram], 1)) for gram, n in counts.items()}

    total = 0.0
    for prediction, captions in zip(predictions, references, strict=True):
        predicted = list(map(compute_tf_idf, _count_ngrams(prediction)))
        for caption in captions:
            penalty = math.exp(-((len(prediction.split()) - len(caption.split())) ** 2) / (2 * CIDER_LENGTH_SIGMA**2))
            cosines = map(_compute_clipped_cosine, predicted, map(compute_tf_idf, _count_ngrams(caption)), strict=True)
            total += penalty * sum(cosines) / len(CIDER_NGRAM_ORDERS) / len(captions)
    return 10 * total / len(predictions)


def _count_ngrams(caption: str) -> list[Counter[NGram]]:
    tokens = caption.split()
    return [Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)) for n in CIDER_NGRAM_ORDERS]


def _compute_clipped_cosine(predicted: dict[NGram, float], reference: dict[NGram, float]) -> float:
    overlap = sum(min(predicted.get(ngram, 0.0), weight) * weight for ngram, weight in reference.items())
    return overlap and overlap / (math.hypot(*predicted.values()) * math.hypot(*reference.values()))
