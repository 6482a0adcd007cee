from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.tokenization import encoding
from hf_gpt1_lstm.tokenization.templates import (
    DELIMITER,
    EXTRACT,
    START,
    add_task_template,
    encode_choices,
    encode_with_template,
    remove_task_template,
)
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

CONTROLS = [START, DELIMITER, EXTRACT]
TEXT = f"a b c {START} {DELIMITER} {EXTRACT}"


def build_test_tokenizer(vocabulary):
    if vocabulary == "gpt2":
        vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
        return GPT2Tokenizer({token: index for index, token in enumerate(vocab)}, [], padding_side="left")
    return build_tokenizer([TEXT] * 3, vocabulary, min_count=1)


def save_and_reload(tokenizer, directory):
    tokenizer.save_pretrained(directory)
    return AutoTokenizer.from_pretrained(directory)


@pytest.fixture(scope="module")
def word_tokenizer():
    tokenizer = build_test_tokenizer("word")
    add_task_template(tokenizer)
    return tokenizer


@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe", "gpt2"])
def test_template_is_added_once_saved_and_removed(vocabulary, tmp_path):
    tokenizer = build_test_tokenizer(vocabulary)
    size, a, b = len(tokenizer), tokenizer.encode(TEXT), tokenizer.encode("b\n")
    add_task_template(tokenizer)
    loaded = save_and_reload(tokenizer, tmp_path)
    reapplied = save_and_reload(tokenizer, tmp_path)
    add_task_template(reapplied)
    start, delimiter, extract = range(size, size + 3)
    for variant in (tokenizer, loaded, reapplied):
        assert len(variant) == size + 3
        assert variant.convert_tokens_to_ids(CONTROLS) == [start, delimiter, extract]
        # TEXT contains the strings of the control tokens, which are encoded as text.
        assert encode_with_template(variant, [TEXT], ["b\n"], 99) == ([[start, *a, delimiter, *b, extract]], [False])
        assert variant.encode(TEXT, "b\n") == [start, *a, delimiter, *b, extract]
        assert variant.encode(TEXT, truncation=True, max_length=4) == [start, *a[:2], extract]
        assert variant(["", TEXT], padding=True).input_ids[0][:3] == [start, extract, variant.pad_token_id]
        remove_task_template(variant)
        assert variant.encode(TEXT) == save_and_reload(variant, tmp_path).encode(TEXT) == a
        assert len(variant) == size + 3


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("abc", max_size=12), st.text("abc", max_size=12), st.integers(5, 20))
def test_truncation_matches_longest_first_strategy(word_tokenizer, first, second, max_length):
    a, b = list(first), list(second)
    while len(a) + len(b) + 3 > max_length:
        initially_shorter = a if len(first) <= len(second) else b
        (initially_shorter if len(a) == len(b) else max(a, b, key=len)).pop()
    (row,), (truncated,) = encode_with_template(word_tokenizer, [" ".join(first)], [" ".join(second)], max_length)
    assert word_tokenizer.convert_ids_to_tokens(row) == [START, *a, DELIMITER, *b, EXTRACT]
    assert truncated == (len(first) + len(second) + 3 > max_length)
    upstream = word_tokenizer([" ".join(first)], [" ".join(second)], truncation=True, max_length=max_length)
    assert [row] == upstream.input_ids


def test_single_texts_keep_their_order_across_batches(word_tokenizer, monkeypatch):
    monkeypatch.setattr(encoding, "batch_by_length", partial(encoding.batch_by_length, target_characters=40))
    rows, truncated = encode_with_template(word_tokenizer, ["a " * n for n in range(7)], None, 6)
    assert [len(row) for row in rows] == [2, 3, 4, 5, 6, 6, 6]
    assert truncated == [False] * 5 + [True] * 2
    assert encode_with_template(word_tokenizer, [], [], 6) == ([], [])


def test_encode_ignores_truncation_and_padding_of_earlier_calls(word_tokenizer):
    word_tokenizer(["a", "a b c"], truncation=True, max_length=3, padding="max_length")
    assert [len(row) for row in encode_with_template(word_tokenizer, ["", "a b c a"], None, 5)[0]] == [2, 5]


@pytest.mark.parametrize(
    ("context", "options", "expected_context", "expected_options"),
    [
        ("ab", ["c", " ", "cc"], "ab", ["c", None, "cc"]),
        ("a" * 500 + "bc", ["a", "bbb"], "aaabc", ["a", "bbb"]),
        ("aaaaaabc", ["a", "bbbbbb"], "aabc", ["a", "bbbb"]),
        ("a", ["c", "b" * 9], "a", ["c", "b" * 7]),
        ("aaaa", ["cccccca", "ccccccb"], "aaaa", ["ccca", "cccb"]),
    ],
)
def test_options_share_the_end_of_the_context(word_tokenizer, context, options, expected_context, expected_options):
    (rows,), _ = encode_choices(word_tokenizer, [" ".join(context)], [[" ".join(option) for option in options]], 11)
    expected = [
        [START, *expected_context, DELIMITER, *option, EXTRACT] if option else [] for option in expected_options
    ]
    assert list(map(word_tokenizer.convert_ids_to_tokens, rows)) == expected


def test_invalid_length_or_missing_template_raises_input_error(word_tokenizer):
    with pytest.raises(InputError, match="at least 5"):
        encode_with_template(word_tokenizer, ["a"], ["b"], 4)
    tokenizer = build_test_tokenizer("word")
    tokenizer.backend_tokenizer.post_processor = None
    with pytest.raises(InputError, match="add_task_tokens"):
        encode_with_template(tokenizer, ["a"], ["b"], 9)
