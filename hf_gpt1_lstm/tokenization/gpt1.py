"""The released GPT-1's tokenizer, with the preprocessing that it was trained with (ftfy, then spaCy's English rules).

The upstream tokenizer has the right vocabulary but BERT's rules: it produces `don ' t` where the model was trained on
`do n't`, and drops line breaks.
"""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from transformers import OpenAIGPTTokenizer, TokenizersBackend

from hf_gpt1_lstm.tokenization.encoding import UNKNOWN, wrap_backend

CAPITAL = "<|capital|>"
# \K leaves an empty match after the word. "I" is always capitalized, and a marker in "Don't" would break "do n't".
_AFTER_CAPITALIZED_WORD = r"(?<![\p{L}\p{N}])\p{Lu}[\p{L}\p{M}\p{N}]++(?!['’]t)\K"

LINE_END = "\n</w>"
MODEL_MAX_LENGTH = 512
# A zero-width space. The vocabulary has no pad token, but no text encodes to this entry once it is normalized.
UNUSED_TOKEN = "\u200b</w>"

_REPLACEMENTS = {
    "[‘’‚‛ʼ´]": "'",
    "[“”„‟]": '"',
    "[‐‑‒–—―]": "-",
    "…": "...",
    "ﬁ": "fi",
    "ﬂ": "fl",
    rf"{LINE_END}|\r\n?|[\u0085\u2028\u2029]": "\n",
    r"[\x{0}-\x{8}\x{e}-\x{1f}\x{7f}\x{ad}\x{200b}\x{feff}]": "",  # invisible
}

_CLITIC = r"(?:n't|'(?:s|d|m|re|ll|ve))(?![\p{L}\p{N}])"
_WORD_PATTERNS = (
    r"\n(?![^\S\n]*\n)",  # blank lines collapse into one line end
    r"\b(?:mrs?|ms|dr|st|jr|mt|vs|inc)\.",
    r"\b(?:\p{L}\.){2,}",  # u.s.
    r"\bcan(?=not\b)|\bgon(?=na\b)|\bgot(?=ta\b)",
    r"'(?:em|cause|bout)\b",
    _CLITIC,
    r"\p{N}+(?:[.:]\p{N}+)+",  # 3.14, 10:30
    rf"(?:(?!{_CLITIC})(?:[\p{{L}}\p{{N}}]|(?<=\p{{L}})'(?=\p{{L}})))+",  # a word, up to its clitic
    r"([^\s\p{L}\p{N}])\1*",  # a run of one punctuation mark
)

_CLOSING_MARK = r"[,;:!?%)\]}]|\.(?!\d)"
SPACED_TOKEN = rf"(?!{_CLITIC}|{_CLOSING_MARK}|[-/])\S"  # the start of a token that follows a word after a space
_WHOLE_TOKEN_END = r"\A(?:\n|<[^<>]+>)\K\z"  # <unk> and similar markers are whole words

# The spaces that decoding removes, in order. \K resets the start of the match; \G is the end of the previous match.
_EXTRA_SPACE_PATTERNS = (
    r" (?=\n)|(?<=\n) | \z",
    r'(?:^|\G(?!^)[^"\n]*")[^"\n]*"\K ',  # after the first, third, ... quotation mark of a line
    r'"(?=\S)[^"\n]*\K (?=")',  # before the mark that closes it
    rf" (?={_CLITIC})",
    rf" (?={_CLOSING_MARK})|(?<=[(\[{{$£€]) ",
    r"(?<=\w) (?=[-/](?: |$))",
    r"(?<=\w[-/]) ",
    r"(?<=\d,) (?=\d{3}\b)|(?<=\bgon) (?=na\b)|(?<=\bgot) (?=ta\b)",
)


def has_word_suffix(tokenizer: TokenizersBackend) -> bool:
    return getattr(tokenizer.backend_tokenizer.model, "end_of_word_suffix", None) == "</w>"


def is_upstream_tokenizer(tokenizer: object) -> bool:
    return isinstance(tokenizer, OpenAIGPTTokenizer) and LINE_END in tokenizer.get_vocab()


def convert_upstream_tokenizer(upstream: TokenizersBackend, config: Mapping[str, Any]) -> TokenizersBackend:
    """The released model gets its original preprocessing. A fine-tuned one keeps the rules that it was trained with.

    Fine-tuning shows in the model's `config`, where `Trainer` disables `use_cache`, or in the tokens that it needed.
    """
    has_released_head = config.get("architectures") in (None, ["OpenAIGPTLMHeadModel"], ["OpenAIGPTModel"])
    has_released_tokens = len(upstream) == upstream.vocab_size and upstream.pad_token is None
    if has_released_head and has_released_tokens and config.get("use_cache", True):
        return restore_original_preprocessing(upstream)
    # OpenAIGPTTokenizer has no start, end or pad token, and rebuilds its rules on loading.
    names = ("extra_special_tokens", "model_input_names", "model_max_length", "name_or_path", "padding_side")
    settings = {name: getattr(upstream, name) for name in (*names, "split_special_tokens", "truncation_side")}
    tokens = {"bos_token": LINE_END, "eos_token": LINE_END, "pad_token": _select_pad_token(upstream)}
    return TokenizersBackend(
        tokenizer_object=upstream.backend_tokenizer, **settings | tokens | upstream.special_tokens_map
    )


def build_entity_decoder() -> decoders.Decoder:
    """A decoder that joins tokens with spaces if none has the `</w>` suffix.

    The token-classification pipeline decodes each word of an entity, and then decodes those words again as tokens.
    """
    return _build_decoder(
        decoders.Replace(CAPITAL, ""),
        decoders.Replace(Regex(_WHOLE_TOKEN_END), "</w>"),
        decoders.Replace(Regex(r"(?<=.)(?<!</w>)\z"), "\t"),
        decoders.Fuse(),
        decoders.Replace(Regex(r"\t(?=[\s\S]*?</w>)"), ""),
        decoders.Replace(Regex(r"\t|</w>"), " "),
    )


def _build_decoder(*steps: decoders.Decoder) -> decoders.Decoder:
    """`steps` put a space after each word."""
    remove_spaces = (decoders.Replace(Regex(pattern), "") for pattern in _EXTRA_SPACE_PATTERNS)
    return decoders.Sequence([*steps, decoders.Fuse(), *remove_spaces])


def _select_pad_token(upstream: TokenizersBackend) -> str:
    return UNKNOWN if upstream.backend_tokenizer.token_to_id(UNUSED_TOKEN) is None else UNUSED_TOKEN


def restore_original_preprocessing(upstream: TokenizersBackend) -> TokenizersBackend:
    """Keep the upstream tokenizer's ids, and replace its normalizer, pre-tokenizer and decoder."""
    backend = Tokenizer.from_str(upstream.backend_tokenizer.to_str())
    replacements = (normalizers.Replace(Regex(pattern), content) for pattern, content in _REPLACEMENTS.items())
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), *replacements, normalizers.Lowercase()])
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(_WORD_PATTERNS)), "removed", invert=True)
    backend.decoder = _build_decoder(decoders.Replace(Regex(rf"</w>\z|{_WHOLE_TOKEN_END}"), " "))
    return wrap_backend(
        backend,
        LINE_END,
        pad_token=_select_pad_token(upstream),
        model_max_length=MODEL_MAX_LENGTH,
        independent_words=True,
        name_or_path=upstream.name_or_path,
    )


def mark_capitals(tokenizer: TokenizersBackend) -> None:
    """Make a lowercasing tokenizer end each capitalized word with a new token. Others are unchanged."""
    backend = tokenizer.backend_tokenizer
    if backend.normalizer is None or backend.normalizer.normalize_str("Ab") != "ab":
        return
    insert_marker = normalizers.Replace(Regex(_AFTER_CAPITALIZED_WORD), CAPITAL)
    backend.normalizer = normalizers.Sequence([insert_marker, backend.normalizer])
    backend.decoder = decoders.Sequence([decoders.Replace(CAPITAL, ""), backend.decoder])
    tokenizer.add_tokens(AddedToken(CAPITAL, normalized=True))
