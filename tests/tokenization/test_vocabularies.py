import hashlib
import random
import sys
import unicodedata
from collections import Counter

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.tokenization import corpus_statistics
from hf_gpt1_lstm.tokenization.encoding import PAD
from hf_gpt1_lstm.tokenization.vocabularies import VOCABULARIES, build_tokenizer

RAW = ['"Hello, world," she said.', "Don't go (not yet)!", "", "The well-known café costs $3.50."] * 5
PRETOKENIZED = [" the cat sat on the <unk> ", " mr. smith 's cat , N years old , sat . "] * 5 + [" a dog "]
CHINESE = ["今天天气很好，我们去公园散步。", "  他说：“我们明天再去。”", "公园里有很多人。"] * 5
CASES = {
    "pretokenized words": ([line.strip() for line in PRETOKENIZED] * 5, "word"),
    "raw words": (RAW, "word"),
    "raw words in Chinese": (CHINESE, "word"),
    "characters": (CHINESE, "char"),
    "byte pairs": (RAW, "bpe"),
    "chinese words": (CHINESE, "chinese-words"),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    lines, vocabulary = CASES[request.param]
    if vocabulary == "chinese-words":
        pytest.importorskip("rjieba")
    if request.param == "raw words in Chinese":
        lines = [line.strip() for line in lines]
    return build_tokenizer(lines, vocabulary), "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def bpe():
    return build_tokenizer(RAW + CHINESE, "bpe")


def list_spans(tokenizer, text):
    return [text[start:end] for start, end in tokenizer(text, return_offsets_mapping=True).offset_mapping]


def build_random_lines(count, word_count=3000):
    rng = random.Random(0)
    lexicon = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(word_count)]
    weights = [1 / rank for rank in range(1, word_count + 1)]
    return [" ".join(rng.choices(lexicon, weights, k=12)) for _ in range(count)]


def test_decoding_restores_the_spacing(case):
    tokenizer, text = case
    assert tokenizer.decode(tokenizer.encode(f"\n{text}")) == f"\n{text}"


def test_offsets_point_at_each_token(case):
    tokenizer, text = case
    for line in text.splitlines(keepends=True):
        expected = [tokenizer.decode([index]).strip(" ") for index in tokenizer.encode(line)]
        assert [span.strip(" ") for span in list_spans(tokenizer, line)] == expected


def test_saved_tokenizer_keeps_ids_and_conventions(case, tmp_path):
    tokenizer, text = case
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert type(loaded) is TokenizersBackend
    assert loaded.get_vocab() == tokenizer.get_vocab()
    assert sorted(loaded.get_vocab().values()) == list(range(len(loaded)))
    assert loaded.encode(text) == tokenizer.encode(text)
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids == tokenizer.encode(text)
    for variant in (tokenizer, loaded):
        assert list(variant(text)) == ["input_ids", "attention_mask"]
        assert variant.encode("") == []
        assert variant.encode("\n") == variant.encode("\r\n") == [variant.eos_token_id] == [variant.bos_token_id]
        assert variant.decode([variant.eos_token_id, variant.pad_token_id], skip_special_tokens=True) == "\n"
        assert variant.pad_token_id == variant.vocab_size != variant.unk_token_id


@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe"])
def test_crlf_and_nfd_text_gives_same_vocabulary_and_ids(vocabulary):
    saved = [unicodedata.normalize("NFD", line) + "\r\n" for line in RAW]
    clean, other = build_tokenizer(RAW, vocabulary), build_tokenizer(saved, vocabulary)
    assert other.get_vocab() == clean.get_vocab()
    assert other.encode("".join(saved)) == clean.encode("\n".join(RAW) + "\n")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from([" ", "\t", "\r", "\n", "<unk>", "<0x41>", "é", "天"])))
def test_bpe_round_trips_any_text(bpe, parts):
    text = "".join(parts)
    decoded = bpe.decode(bpe.encode(text), skip_special_tokens=True)
    expected = unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
    prefix_space = regex.compile(r"(?m)^ (?=\S)")
    assert prefix_space.sub("", unicodedata.normalize("NFC", decoded)) == prefix_space.sub("", expected)


def test_pretokenized_words_get_the_ids_of_their_sentence(bpe):
    for line in ["Hello, world", "unseen Ω 3.50 (x)"]:
        assert bpe(line.split(), is_split_into_words=True).input_ids == bpe.encode(line)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (PRETOKENIZED * 2, "word"),
        (build_random_lines(3000), "word"),
        (["今天 天气 很 好 ， 我们 去 公园 散步 。"] * 5, "word"),
        (RAW, "bpe"),
        (["A dog runs in the park.", "Two men play chess."] * 50, "bpe"),
        (["hello world"], "bpe"),
        (CHINESE, "char"),
        (["今日はいい天気ですね。"], "bpe"),
        (["one <unk> among words that occur once"], "bpe"),
    ],
)
def test_auto_selects_vocabulary_type(lines, expected):
    assert build_tokenizer(lines).get_vocab() == build_tokenizer(lines, expected).get_vocab()


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize(
    "lines", [RAW, PRETOKENIZED, [*build_random_lines(1000), "<unk> " * 100]], ids=["raw", "unk", "large"]
)
@pytest.mark.parametrize("copy_count", [1, 2])
def test_string_from_one_row_is_excluded_from_vocabulary(vocabulary, lines, copy_count):
    tokenizer = build_tokenizer(lines + ["write to zqxw@vuyt.org , pin 86419 Ж"] * copy_count, vocabulary)
    assert not [token for token in tokenizer.get_vocab() if regex.search("zqxw|vuyt|86419|Ж", token)]


def test_duplicates_count_if_most_words_repeat_only_through_them():
    lines = [f"word{index}" for index in range(20)] * 2
    assert set(build_tokenizer([*lines, "86419"], "word").get_vocab()) == {*lines, "<unk>", "\n", PAD}


def test_min_count_one_keeps_every_word():
    lines = [*build_random_lines(1000), "<unk> " * 100]
    assert set(build_tokenizer(lines, "word", min_count=1).get_vocab()) == {*" ".join(lines).split(), "\n", PAD}


def test_only_the_exact_published_vocabulary_keeps_its_singletons(monkeypatch):
    monkeypatch.setattr(corpus_statistics, "PENN_TREEBANK_SHA256", hashlib.sha256(b"<unk> aer the").hexdigest())
    assert "aer" in build_tokenizer(["the <unk> the aer"], "word").get_vocab()
    assert "aer" not in build_tokenizer(["the <unk> the aer 86419"], "word").get_vocab()


def test_words_seen_once_train_the_unknown_token():
    lines = build_random_lines(1000)
    counts = Counter(" ".join(lines).split())
    tokenizer = build_tokenizer(lines, "word")
    assert tokenizer.encode(" ".join(lines)).count(tokenizer.unk_token_id) == list(counts.values()).count(1) > 0


def test_vocab_size_and_min_count_keep_most_frequent_entries():
    lines = ["c a b a b a d"]
    assert build_tokenizer(lines, "word", vocab_size=3).get_vocab() == {"<unk>": 0, "\n": 1, "a": 2, PAD: 3}
    assert set(build_tokenizer(lines, "word", min_count=2).get_vocab()) == {"<unk>", "\n", "a", "b", PAD}


@pytest.mark.parametrize("size", [258, 270, 1000])
def test_bpe_has_requested_size_and_deterministic_ids(size):
    lines = build_random_lines(500) + CHINESE
    first, second = (build_tokenizer(lines, "bpe", size) for _ in range(2))
    assert first.vocab_size == size
    assert first.backend_tokenizer.to_str() == second.backend_tokenizer.to_str()
    assert first.decode(first.encode(CHINESE[0])) == CHINESE[0]


def test_chinese_words_need_segmenter_only_for_training(monkeypatch):
    pytest.importorskip("rjieba")
    tokenizer = build_tokenizer(CHINESE, "chinese-words")
    monkeypatch.setitem(sys.modules, "rjieba", None)
    assert list_spans(tokenizer, "明天我们去公园") == ["明天", "我们", "去", "公园"]
    with pytest.raises(InputError, match="pip install"):
        build_tokenizer(CHINESE, "chinese-words")


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        ([], {}, "empty"),
        (["", " \t"], {}, "blank"),
        (iter(RAW), {}, "read twice"),
        (RAW, {"vocabulary": "words"}, "Choose one of"),
        (RAW, {"vocabulary": "bpe", "vocab_size": 100}, "at least 258"),
        (RAW, {"vocab_size": 0}, "at least 3"),
        (RAW, {"min_count": 0}, "at least 1"),
        (RAW, {"vocabulary": "word", "min_count": 99}, "Lower min_count"),
    ],
)
def test_invalid_arguments_raise_input_error(lines, arguments, message):
    with pytest.raises(InputError, match=message):
        build_tokenizer(lines, **arguments)
