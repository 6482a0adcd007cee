"""Learn a vocabulary of words, characters or byte pairs from a corpus, or extend one."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import regex
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import TokenizersBackend

from hf_gpt1_lstm.errors import InputError, import_extra
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.tokenization import corpus_statistics, encoding
from hf_gpt1_lstm.tokenization.corpus_statistics import DeduplicatedLines, count_units
from hf_gpt1_lstm.tokenization.encoding import LETTER, LINE_END, PAD, TOKENIZED_WORD, UNKNOWN, UNSPACED
from hf_gpt1_lstm.tokenization.templates import CONTROL_TOKENS, keep_leading_space

VOCABULARIES = ("auto", "word", "char", "bpe", "chinese-words")
RESERVED_TOKENS = (UNKNOWN, LINE_END)
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
BPE_BASE_SIZE = len(RESERVED_TOKENS) + len(BYTE_TOKENS)
MAX_DEFAULT_SIZE = 50_000
MAX_DEFAULT_BPE_SIZE = 32_000
# A string that occurs once may be private. As <unk>, it also teaches the model how likely an unknown word is.
DEFAULT_MIN_COUNT = 2

# Raw text is words and punctuation marks. A mark includes its adjacent spaces, and the space between two
# words is implicit, so that a word has the same id at any position and decoding restores the spacing.
_WORD = rf"{UNKNOWN}|(?:{LETTER})+(?:['’](?:{LETTER})+)*"
_WORD_OR_MARK = rf"{_WORD}|(?:(?<=\S) )?(?!{_WORD})\S(?: (?=\S))?"
_SPACES = r"[^\S\n]+"
_RUNS = r"[^\S\r\n]+|\S+|\r(?!\n)"
# Merges stay within a run of letters, digits or marks with the space before it, or within a run of spaces.
_BPE_UNITS = rf" ?[\p{{L}}\p{{M}}]+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+|[^\S\r\n]+(?!\S)|{_RUNS}"
# BPE reads a space before the first word of a line, so that a word has the same ids there and in a list of words.
_SPACED_WORD = rf"(?=[^\s{UNSPACED}])"

# The vocabularies that have unknown words, by the model type and the pre-tokenizer pattern of a saved tokenizer.
_CLOSED_VOCABULARIES = {
    ("WordLevel", TOKENIZED_WORD): "pretokenized-words",
    ("WordLevel", _WORD_OR_MARK): "word",
    ("BPE", _RUNS): "char",
    ("Unigram", _RUNS): "chinese-words",
}


class ByteFallbackTokenizer(TokenizersBackend):
    """transformers' `train_new_from_iterator` drops the byte tokens, so that unseen characters become unknown."""

    def train_new_from_iterator(self, text_iterator: Any, vocab_size: int, *args: Any, **kwargs: Any) -> Any:
        _require_at_least("vocab_size", vocab_size, BPE_BASE_SIZE)
        tokenizer = super().train_new_from_iterator(text_iterator, vocab_size - len(BYTE_TOKENS), *args, **kwargs)
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in BYTE_TOKENS:
            state["model"]["vocab"].setdefault(token, len(state["model"]["vocab"]))
        tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(state)).model
        return tokenizer


ByteFallbackTokenizer.__name__ = TokenizersBackend.__name__  # the saved name, which must load without the package


def keep_byte_fallback(tokenizer: TokenizersBackend) -> None:
    """Make a subword tokenizer keep its byte fallback in `train_new_from_iterator`, in place."""
    if type(tokenizer) is TokenizersBackend and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False):
        tokenizer.__class__ = ByteFallbackTokenizer


def build_tokenizer(
    lines: Iterable[str],
    vocabulary: str = "auto",
    vocab_size: int | None = None,
    min_count: int | None = None,
    max_length: int | None = GPT1Config.n_positions,
) -> TokenizersBackend:
    """Learn a tokenizer from `lines`, which is read twice. The same text always gives the same ids.

    `vocab_size` is an upper limit that includes <unk> and the line end, but not the pad token. `min_count` is
    how often a word, character or pair must occur to get an entry. `truncation=True` keeps `max_length` tokens.
    """
    if vocabulary not in VOCABULARIES:
        raise InputError(f"vocabulary is {vocabulary!r}. Choose one of: {', '.join(VOCABULARIES)}.")
    _require_at_least("vocab_size", vocab_size, BPE_BASE_SIZE if vocabulary == "bpe" else len(RESERVED_TOKENS) + 1)
    _require_at_least("min_count", min_count, 1)
    if iter(lines) is lines:
        raise InputError("The text is read twice, but `lines` is an iterator. Pass a list or a Dataset.")
    if min_count is None:
        lines = DeduplicatedLines(lines)
    sample = corpus_statistics.sample_blocks(lines)
    if not any(block.strip() for block in sample):
        raise InputError("The training text is empty or blank. A vocabulary needs at least one line of text.")

    excerpt = "".join(sample[:: 1 + len(sample) // 128])
    if vocabulary == "auto":
        vocabulary = corpus_statistics.select_vocabulary(excerpt)
        if vocabulary == "bpe" and vocab_size is not None and vocab_size < BPE_BASE_SIZE:
            vocabulary = "char"

    has_independent_words = vocabulary == "bpe" or (vocabulary == "word" and corpus_statistics.is_pretokenized(excerpt))
    if vocabulary == "bpe":
        backend = _train_bpe(sample, vocab_size, min_count)
    else:
        vocabulary = "pretokenized-words" if has_independent_words else vocabulary
        backend = _train_closed_vocabulary(lines, vocabulary, vocab_size, min_count)
    tokenizer = encoding.wrap_backend(
        backend, pad_token=PAD, independent_words=has_independent_words, model_max_length=max_length
    )
    keep_byte_fallback(tokenizer)
    keep_leading_space(tokenizer)
    return tokenizer


def extend_vocabulary(
    tokenizer: TokenizersBackend, lines: Iterable[str], vocab_size: int | None = None, min_count: int | None = None
) -> None:
    """Append the entries that `build_tokenizer` would learn from `lines`, in place. Existing ids do not change.

    Only our word, character and Chinese vocabularies are extended: subword vocabularies can already encode new words.
    """
    _require_at_least("vocab_size", vocab_size, tokenizer.vocab_size)
    _require_at_least("min_count", min_count, 1)
    if min_count is None:
        lines = DeduplicatedLines(lines)
    backend = tokenizer.backend_tokenizer
    state = json.loads(backend.to_str())
    model = state["model"]
    if (vocabulary := _CLOSED_VOCABULARIES.get((model["type"], encoding.get_unit_pattern(tokenizer)))) is None:
        return

    counts, word_counts = _count_entries(lines, vocabulary)
    vocab = tokenizer.get_vocab()
    new_entries = [entry for entry in _select_entries(counts, vocab_size, min_count) if entry not in vocab]
    # No text encodes to an entry that normalization changes. The letters around it protect its outer spaces.
    new_entries = [entry for entry in new_entries if entry in backend.normalizer.normalize_str(f"a{entry}a")]
    new_entries = new_entries[: vocab_size and max(vocab_size - len(vocab), 0)]
    if not new_entries:
        return
    # An added token keeps its id only as an entry of the model, since others are numbered after the last entry.
    added_tokens = sorted(vocab, key=vocab.__getitem__)[tokenizer.vocab_size :]
    appended = [*added_tokens, *new_entries]
    if model["type"] == "Unigram":
        model["vocab"] += _score_entries(appended, word_counts)
    else:
        model["vocab"] |= {entry: index for index, entry in enumerate(appended, tokenizer.vocab_size)}
    backend.model = Tokenizer.from_str(json.dumps(state)).model
    # A special token's string in the input must not encode to its entry.
    for token in added_tokens if vocabulary in ("pretokenized-words", "chinese-words") else ():
        if token in tokenizer.all_special_tokens:
            backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace(token, UNKNOWN)])


def is_character_vocabulary(tokenizer: TokenizersBackend) -> bool:
    return isinstance(tokenizer.backend_tokenizer.model, models.BPE) and encoding.get_unit_pattern(tokenizer) == _RUNS


def _require_at_least(name: str, value: int | None, minimum: int) -> None:
    if value is not None and value < minimum:
        raise InputError(f"{name} is {value}, but this vocabulary needs at least {minimum}. Raise it or omit it.")


def _select_entries(counts: Counter[str], vocab_size: int | None, min_count: int | None) -> list[str]:
    """The entries that occur `min_count` times or more, most frequent first."""
    min_count = min_count or (1 if corpus_statistics.is_penn_treebank(counts) else DEFAULT_MIN_COUNT)
    excluded = {*RESERVED_TOKENS, *CONTROL_TOKENS, PAD}
    entries = [entry for entry, count in counts.most_common() if count >= min_count and entry not in excluded]
    is_size_fixed = vocab_size or corpus_statistics.has_unknown_markers(counts)
    return entries if is_size_fixed else entries[: MAX_DEFAULT_SIZE - len(RESERVED_TOKENS)]


def _build_backend(model: models.Model, pattern: str, *decoder_steps: decoders.Decoder) -> Tokenizer:
    """`model` reads each match of `pattern` separately. A line end becomes CRLF (see `wrap_backend`)."""
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Replace(Regex(r"\r?\n"), "\r\n")])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(rf"{pattern}|\n"), "removed", invert=True)
    backend.decoder = decoders.Sequence([decoders.Replace("\r\n", "\n"), *decoder_steps])
    return backend


def _count_entries(lines: Iterable[str], vocabulary: str) -> tuple[Counter[str], Counter[str]]:
    """The counts of the candidate entries and, for `chinese-words`, of the words that jieba finds."""
    word_counts = Counter[str]()
    if vocabulary == "word":
        spaces, units = regex.compile(_SPACES), regex.compile(_WORD_OR_MARK)
        return count_units(lines, lambda block: units.findall(spaces.sub(" ", block))), word_counts
    if vocabulary == "chinese-words":
        rjieba = import_extra("rjieba", "chinese", "vocabulary=chinese-words")
        word_counts = count_units(lines, lambda block: (word for word in rjieba.cut(block) if word.isalnum()))
    # Characters are ranked by all their occurrences, so `vocab_size` drops a word before its characters.
    return count_units(lines, str.split if vocabulary == "pretokenized-words" else iter) | word_counts, word_counts


def _train_closed_vocabulary(
    lines: Iterable[str], vocabulary: str, vocab_size: int | None, min_count: int | None
) -> Tokenizer:
    counts, word_counts = _count_entries(lines, vocabulary)
    if not (entries := _select_entries(counts, vocab_size, min_count)):
        raise InputError(
            f"The vocabulary is empty: nothing in the text reaches min_count={min_count or DEFAULT_MIN_COUNT}. "
            "Lower min_count, set vocabulary=bpe, or use more text."
        )
    vocab = {entry: index for index, entry in enumerate([*RESERVED_TOKENS, *entries][:vocab_size])}
    if vocabulary == "char":
        return _build_backend(models.BPE(vocab, merges=[], unk_token=UNKNOWN), _RUNS, decoders.Fuse())
    if vocabulary == "chinese-words":  # a unigram model approximates jieba's segmentation without depending on it
        model = models.Unigram(_score_entries(list(vocab), word_counts), unk_id=vocab[UNKNOWN])
        return _build_backend(model, _RUNS, decoders.Fuse())
    if vocabulary == "pretokenized-words":
        join_words = decoders.Replace(Regex(r"\A(?=\S)"), " "), decoders.Fuse(), decoders.Replace(Regex("^ "), "")
        return _build_backend(models.WordLevel(vocab, UNKNOWN), TOKENIZED_WORD, *join_words)
    backend = _build_backend(
        models.WordLevel(vocab, UNKNOWN),
        _WORD_OR_MARK,
        # No entry holds a tab, so tabs can mark word boundaries. Two consecutive tabs become a space.
        decoders.Replace(Regex(rf"\A(?:{_WORD})\K\z"), "\t"),
        decoders.Replace(Regex(rf"\A(?={_WORD})"), "\t"),
        decoders.Fuse(),
        decoders.Replace("\t\t", " "),
        decoders.Replace("\t", ""),
    )
    backend.normalizer = normalizers.Sequence([normalizers.Replace(Regex(_SPACES), " "), *backend.normalizer])
    return backend


def _train_bpe(sample: list[str], vocab_size: int | None, min_count: int | None) -> Tokenizer:
    """Sennrich et al. (2016). A character without an entry is encoded as bytes, so no text is unknown."""
    character_counts = count_units(sample, iter)
    if vocab_size is None:
        # By Heaps' law, the number of distinct words grows about as the square root of the text.
        merge_count = 3 * math.isqrt(character_counts.total())
        vocab_size = min(BPE_BASE_SIZE + len(character_counts) + merge_count, MAX_DEFAULT_BPE_SIZE)
    min_count = min_count or DEFAULT_MIN_COUNT
    # Selected here because the trainer would break ties between characters at random.
    alphabet = [unit for unit, count in character_counts.most_common() if count >= min_count and unit != LINE_END]
    alphabet = alphabet[: vocab_size - BPE_BASE_SIZE]
    trainer = trainers.BpeTrainer(
        # The trainer reserves memory for the whole size at once, and a text has fewer merges than characters.
        vocab_size=min(vocab_size, BPE_BASE_SIZE + len(alphabet) + character_counts.total()),
        min_frequency=min_count,
        special_tokens=[*RESERVED_TOKENS, *BYTE_TOKENS],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    trained = _build_bpe_backend(models.BPE(unk_token=UNKNOWN, byte_fallback=True))
    trained.train_from_iterator(sample, trainer)
    # Only the model is kept: in `trained`, the bytes have become special tokens.
    return _build_bpe_backend(trained.model)


def _build_bpe_backend(model: models.Model) -> Tokenizer:
    remove_prefix = decoders.Replace(Regex(rf"(?<=\n) {_SPACED_WORD}"), "")
    backend = _build_backend(model, _BPE_UNITS, decoders.ByteFallback(), decoders.Fuse(), remove_prefix)
    add_prefix = normalizers.Replace(Regex(f"^{_SPACED_WORD}"), " ")
    backend.normalizer = normalizers.Sequence([*backend.normalizer, add_prefix])
    return backend


def _score_entries(entries: list[str], word_counts: Counter[str]) -> list[tuple[str, float]]:
    """Smoothed log-frequencies. Multiples of 1/64 are exact in JSON, so ties break identically after loading."""
    total = word_counts.total() + len(entries)
    return [(entry, round(64 * math.log((word_counts[entry] + 1) / total)) / 64) for entry in entries]
