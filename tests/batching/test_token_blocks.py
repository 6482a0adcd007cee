import string
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers
from transformers import GPT2Tokenizer, OpenAIGPTTokenizer

from hf_gpt1_lstm.batching import token_blocks
from hf_gpt1_lstm.batching.token_blocks import count_tokens, tokenize_corpus
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.tokenization import encoding
from hf_gpt1_lstm.tokenization.gpt1 import restore_original_preprocessing
from hf_gpt1_lstm.tokenization.templates import EXTRACT, add_task_template
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

RAW = ["The cat sat,   and didn't\t  move.", "A dog ran off: 天气 good."] * 2
PARTS = [*" \t,.'\x1c\x85\xa0\u0301天", "   ", "\r ", "The", "cat", "didn't", "<unk>", EXTRACT]


def build_vocab(tokens):
    return {token: index for index, token in enumerate(tokens)}


@pytest.fixture(scope="module", params=["pretokenized", "word", "char", "bpe", "gpt1", "gpt2", "template"])
def tokenizer(request):
    if request.param == "pretokenized":
        return build_tokenizer(["The cat , <unk> ."])
    if request.param == "gpt1":
        vocab = ["<unk>", *string.printable, *(letter + "</w>" for letter in string.printable)]
        return restore_original_preprocessing(OpenAIGPTTokenizer(build_vocab(vocab), []))
    if request.param == "gpt2":
        vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġc", "<|endoftext|>"]
        return GPT2Tokenizer(build_vocab(vocab), [("Ġ", "c")])
    if request.param == "template":
        tokenizer = build_tokenizer(RAW, "bpe")
        add_task_template(tokenizer)
        return tokenizer
    return build_tokenizer(RAW, request.param)


def encode_each_line(lines, tokenizer):
    stream = [tokenizer.eos_token_id]
    for line in lines:
        stream += [*tokenizer.encode(line, add_special_tokens=False), tokenizer.eos_token_id]
    return stream


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=12).map("".join), max_size=6))
def test_stream_equals_encoding_each_line(tokenizer, tmp_path_factory, lines):
    stream = tokenize_corpus(lines, tokenizer, tmp_path_factory.getbasetemp() / "ids")
    assert stream.tolist() == encode_each_line(lines, tokenizer)


def test_stream_is_independent_of_chunk_batch_and_cache_sizes(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_CHUNK_CHARACTERS", 40)
    monkeypatch.setattr(token_blocks, "batch_by_length", partial(encoding.batch_by_length, target_characters=100))
    monkeypatch.setattr(token_blocks, "MAX_WORD_CACHE_BYTES", 500)
    lines = [" ".join(RAW * 9), "", "The cat " * 50, "cat"]
    assert max(map(len, encoding.iter_line_chunks(lines))) <= 41
    assert tokenize_corpus(lines, tokenizer, tmp_path / "ids").tolist() == encode_each_line(lines, tokenizer)


def test_long_line_without_spaces_round_trips(tmp_path):
    tokenizer = build_tokenizer(["天气很好"], "char", min_count=1)
    line = "天气很好" * 10_000
    assert tokenizer.decode(tokenize_corpus([line], tokenizer, tmp_path / "ids").tolist()) == f"\n{line}\n"


def test_items_are_split_at_line_breaks(tokenizer, tmp_path):
    stream = tokenize_corpus(["The\r\n\r\ncat\n", "", "cat"], tokenizer, tmp_path / "ids")
    assert stream.tolist() == encode_each_line(["The", "", "cat", "", "cat"], tokenizer)


def test_added_token_can_span_words(tmp_path):
    tokenizer = build_tokenizer(RAW, "bpe")
    tokenizer.add_tokens(["The cat"])
    assert tokenize_corpus(RAW, tokenizer, tmp_path / "ids").tolist() == encode_each_line(RAW, tokenizer)


@pytest.mark.parametrize(("size", "dtype"), [(256, np.uint8), (257, np.uint16), (65_537, np.uint32)])
def test_dtype_is_the_smallest_that_holds_every_id(tmp_path, size, dtype):
    lines = [f"w{index}" for index in range(size - 2)]
    tokenizer = build_tokenizer(lines, "word", vocab_size=size, min_count=1)
    stream = tokenize_corpus(lines, tokenizer, tmp_path / "new" / "ids", size)
    assert isinstance(stream, np.memmap)
    assert (stream.dtype, stream.max()) == (dtype, size - 1)


def test_failed_write_keeps_previous_stream(tmp_path):
    def iter_failing_lines():
        yield "cat"
        raise InputError("unreadable")

    tokenizer = build_tokenizer(RAW)
    expected = tokenize_corpus(RAW, tokenizer, tmp_path / "ids").tobytes()
    with pytest.raises(InputError, match="unreadable"):
        tokenize_corpus(iter_failing_lines(), tokenizer, tmp_path / "ids")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


def test_tokenizer_without_eos_token_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="eos_token"):
        tokenize_corpus(RAW, OpenAIGPTTokenizer(), tmp_path / "ids")


def test_count_tokens_sums_over_chunks(monkeypatch):
    monkeypatch.setattr(token_blocks, "COUNT_CHUNK_TOKENS", 7)
    stream = np.random.default_rng(0).integers(9, size=100, dtype=np.uint16)
    counts, expected = count_tokens(stream, 12), Counter(stream.tolist())
    assert counts.dtype == np.int64
    assert counts.tolist() == [expected[index] for index in range(12)]
