"""The n-grams that a model computes from token ids, against those that Python computes from the text."""

import random

import numpy as np
import pytest
import regex
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from hf_gpt1_lstm.inference.linear_terms import compute_features
from hf_gpt1_lstm.loading.ngram_tables import build_extractor, build_spellings
from hf_gpt1_lstm.models.linear_terms import NgramClassifier
from hf_gpt1_lstm.models.ngrams import KIND_COUNT, Kind
from hf_gpt1_lstm.models.pair_matching import compute_overlap
from hf_gpt1_lstm.models.task_tokens import DELIMITER, add_task_template
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

WORD = regex.compile(r"\p{Han}|(?:(?!\p{Han})[\p{L}\p{N}])+|\S")


def sample_texts(seed, alphabet="abAB1é  ,汤好", count=30):
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=rng.randint(0, 20))) for _ in range(count)]


def create_tokenizer(vocabulary="bpe"):
    add_task_template(tokenizer := build_tokenizer(sample_texts(0, count=200), vocabulary))
    return tokenizer


def list_word_ngrams(text):
    words = WORD.findall(text.lower())
    shapes = [regex.sub(r"[^aA0]", ".", regex.sub(r"\d", "0", to_case_pattern(word))) for word in WORD.findall(text)]
    bigrams = zip(["", *words], words, strict=False)
    return [*words, *(f"{a} {b}" for a, b in bigrams), *(f"shape: {shape[0]}{shape[-1]}" for shape in shapes)]


def to_case_pattern(word):
    return regex.sub(r"\p{Lu}", "A", regex.sub(r"\p{Ll}", "a", word))


def list_character_ngrams(text):
    padded = [f" {run} " for run in text.lower().split()]
    ngrams = (run[start : start + n] for run in padded for n in range(1, 6) for start in range(len(run) - n + 1))
    return [ngram for ngram in ngrams if ngram != " "]


# The second alphabet has characters that the tokenizer splits into bytes.
@pytest.mark.parametrize(("vocabulary", "alphabet"), [("char", "abAB1é  ,汤好"), ("bpe", "abAB1é  ,汤好zж凉热🙂")])
def test_tfidf_inner_products_match_scikit_learn(vocabulary, alphabet):
    tokenizer, train, test = create_tokenizer(vocabulary), sample_texts(1, alphabet), sample_texts(2, alphabet)
    extractor = build_extractor(build_spellings(tokenizer, len(tokenizer)), tokenizer(train).input_ids, 10**6)
    features = compute_features(NgramClassifier(extractor, 2), tokenizer(train + test).input_ids, None)

    expected = 0
    for analyzer in (list_word_ngrams, list_character_ngrams):
        reference = TfidfVectorizer(analyzer=analyzer, sublinear_tf=True).fit(train).transform(train + test)
        expected += (reference @ reference.T).toarray()
    np.testing.assert_allclose((features @ features.T).toarray(), expected, atol=1e-5)


def test_table_keeps_the_most_frequent_ngrams():
    tokenizer = create_tokenizer()
    rows, spellings = tokenizer(sample_texts(1)).input_ids, build_spellings(tokenizer, len(tokenizer))
    small, complete = build_extractor(spellings, rows, 21), build_extractor(spellings, rows, 10**6)
    assert small.idf[:-1].sort().values.tolist() == complete.idf.sort().values[:20].tolist()


def test_each_token_maps_to_the_word_in_which_it_ends():
    tokenizer, texts = create_tokenizer(), sample_texts(3)
    extractor = build_extractor(build_spellings(tokenizer, len(tokenizer)), [], 1)
    batch = tokenizer(texts, padding=True, return_offsets_mapping=True, return_tensors="pt")
    ngrams = extractor(batch.input_ids, batch.attention_mask.bool())
    for row, text in enumerate(texts):
        spans = [match.span() for match in WORD.finditer(text)]
        assert ngrams.word_counts[row] == len(spans)
        for column, (start, end) in enumerate(batch.offset_mapping[row].tolist()):
            if end > start and text[end - 1] != " " and tokenizer.decode(batch.input_ids[row, column]).strip():
                word_index = ngrams.token_word_indices[row, column] - ngrams.get_word_offsets()[row]
                assert spans[word_index][0] < end <= spans[word_index][1]
                assert ngrams.token_roles[row, column] in (0, 1)


def test_overlap_is_the_fraction_of_words_in_the_other_text():
    tokenizer, first, second = create_tokenizer(), sample_texts(4), sample_texts(5)
    extractor = build_extractor(build_spellings(tokenizer, len(tokenizer)), [], 1)
    batch = tokenizer(first, second, padding=True, return_tensors="pt")
    ngrams = extractor(batch.input_ids, batch.attention_mask.bool(), tokenizer.convert_tokens_to_ids(DELIMITER))
    texts, mask = ngrams.text_indices[ngrams.word_indices], torch.ones(2 * len(first), 1)
    fractions = compute_overlap(ngrams, torch.ones(len(texts)), texts, mask)[1][:, Kind.WORD]
    assert (ngrams.keys % KIND_COUNT == Kind.WORD).sum() == ngrams.word_counts.sum()

    pairs = [[WORD.findall(text.lower()) for text in pair] for pair in zip(first, second, strict=True)]
    expected = [sum(word in b for word in a) / max(len(a), 1) for pair in pairs for a, b in (pair, pair[::-1])]
    assert fractions.tolist() == pytest.approx(expected)
