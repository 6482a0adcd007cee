"""The whitespace rules that are saved in a tokenizer."""

import pytest
from ecosystem import STORED, save_upstream_gpt
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hf_gpt1_lstm import load_tokenizer
from hf_gpt1_lstm.tokenization.templates import normalize_whitespace, prepare_for_generation
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

RAW_TEXT, TOKENIZED_TEXT = "she said: don't go. then (twice) she went", "she said : go . then she went"


def build_tokenizer_and_text(vocabulary, directory):
    if vocabulary == "gpt1":
        save_upstream_gpt(directory)
        return load_tokenizer(directory), "she said don't go. then she went"
    text = TOKENIZED_TEXT if vocabulary == "tokenized" else RAW_TEXT
    return build_tokenizer([text] * 9, "word" if vocabulary == "tokenized" else vocabulary), text


def apply_twice_and_reload(function, tokenizer, directory):
    function(tokenizer)
    state = tokenizer.backend_tokenizer.to_str()
    function(tokenizer)
    assert tokenizer.backend_tokenizer.to_str() == state
    tokenizer.save_pretrained(directory)
    return AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("vocabulary", ["tokenized", "word", "char", "bpe", "gpt1"])
def test_prompt_plus_decoded_continuation_equals_text(vocabulary, tmp_path):
    tokenizer, text = build_tokenizer_and_text(vocabulary, tmp_path)
    tokenizer = apply_twice_and_reload(prepare_for_generation, tokenizer, tmp_path)
    ids = tokenizer.encode(text)
    for prompt in ("she", "she said", text[: text.index("go") + 2], text.removesuffix(" went")):
        assert prompt + tokenizer.decode(ids[len(tokenizer.encode(prompt)) :]) == text


def test_stored_tokenizer_keeps_ids_and_decodes_unknown_words(tmp_path):
    original, text = load_tokenizer(STORED / "lm-lstm"), "zebra was <unk> film"
    tokenizer = apply_twice_and_reload(prepare_for_generation, load_tokenizer(STORED / "lm-lstm"), tmp_path)
    assert [tokenizer.encode(string) for string in (text, "<unk>")] == [
        original.encode(string) for string in (text, "<unk>")
    ]
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == " <unk> was <unk> film"


@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe", "gpt1"])
def test_normalized_whitespace_gives_the_ids_of_the_clean_text(vocabulary, tmp_path):
    original, text = build_tokenizer_and_text(vocabulary, tmp_path)
    tokenizer = apply_twice_and_reload(
        normalize_whitespace, build_tokenizer_and_text(vocabulary, tmp_path)[0], tmp_path
    )
    assert tokenizer.decode(tokenizer.encode(f"{text}\n{text}"), skip_special_tokens=True) == f"{text}\n{text}"

    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(st.lists(st.sampled_from(["she", "go", " ", "\t", "\u00a0", "\u3000", "\x1f"])).map("".join))
    def check_ids(text):
        assert tokenizer.encode(text) == original.encode(" ".join(text.split()))

    check_ids()
