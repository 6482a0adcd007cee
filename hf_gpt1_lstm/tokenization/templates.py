"""Adapting a tokenizer to a task: the input templates of Radford et al. (2018), section 3.3, and spacing rules."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from transformers import TokenizersBackend

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.models.task_tokens import CONTROL_TOKENS, DELIMITER, EXTRACT, START, add_task_template  # noqa: F401
from hf_gpt1_lstm.tokenization import encoding
from hf_gpt1_lstm.tokenization.encoding import LETTER, TOKENIZED_WORD, UNKNOWN, encode_batch, get_unit_pattern
from hf_gpt1_lstm.tokenization.gpt1 import SPACED_TOKEN, build_entity_decoder, has_word_suffix

_WHITESPACE = r"[\s\x{1c}-\x{1f}]"  # as in Python's str.isspace


def remove_task_template(tokenizer: TokenizersBackend) -> None:
    """Stop adding the control tokens. They keep their ids, as the model keeps their rows."""
    if tokenizer.eos_token == EXTRACT:
        tokenizer.eos_token = tokenizer.bos_token
    if _has_template(tokenizer):
        encoding.add_pair_template(tokenizer)


def encode_with_template(
    tokenizer: TokenizersBackend, first: Sequence[str], second: Sequence[str] | None, max_length: int
) -> tuple[list[list[int]], list[bool]]:
    """Return each row's ids in the task template, and whether its text was truncated to fit `max_length`."""
    columns = [first] if second is None else [first, second]
    text_length = _get_text_length(tokenizer, max_length, len(columns))
    start, delimiter, extract = get_template(tokenizer, len(columns))
    rows, truncated = [], []
    for batch in encoding.batch_by_length(zip(*columns, strict=True), get_length=_count_characters):
        for parts in zip(*(encode_batch(tokenizer, texts) for texts in zip(*batch, strict=True)), strict=True):
            truncated.append(sum(map(len, parts)) > text_length)
            if second is None:
                rows.append([*start, *parts[0][:text_length], *extract] or [tokenizer.eos_token_id])
            else:
                a, b = _truncate_longest_first(parts[0], parts[1], text_length)
                rows.append([*start, *a, *delimiter, *b, *extract])
    return rows, truncated


def encode_choices(
    tokenizer: TokenizersBackend, contexts: Sequence[str], choices: Sequence[Sequence[str]], max_length: int
) -> tuple[list[list[list[int]]], list[bool]]:
    """Return the ids of each question's options, and whether it was truncated. A blank option has no ids."""
    text_length = _get_text_length(tokenizer, max_length, 2)
    start, delimiter, extract = get_template(tokenizer, 2)
    truncate = partial(encoding.truncate_text, tokenizer, token_count=max_length)
    questions = (
        [truncate(context, keep_end=True), *map(truncate, options)]
        for context, options in zip(contexts, choices, strict=True)
    )
    examples, truncated = [], []
    for batch in encoding.batch_by_length(questions, get_length=_count_characters):
        ids = iter(encode_batch(tokenizer, [text for texts in batch for text in texts]))
        for texts in batch:
            context, *options = islice(ids, len(texts))
            nonblank = {index: option for index, option in enumerate(options) if texts[1 + index].strip()}
            max_option_length = max(map(len, nonblank.values()), default=0)
            truncated.append(len(context) + max_option_length > text_length)
            # All options get the same context. Its end is kept, since a question follows its article.
            context_length = min(len(context), max(text_length - max_option_length, text_length // 2))
            option_length = text_length - context_length
            # Options that are too long first lose the prefix that they share, which cannot distinguish them.
            offset = min(
                encoding.get_common_prefix_length([*nonblank.values()]), max(max_option_length - option_length, 0)
            )
            prefix = [*start, *context[len(context) - context_length :], *delimiter]
            rows = {index: [*prefix, *option[offset:][:option_length], *extract] for index, option in nonblank.items()}
            examples.append([rows.get(index, []) for index in range(len(options))])
    return examples, truncated


def count_unknown_tokens(tokenizer: TokenizersBackend, rows: Iterable[list[int]]) -> tuple[int, int]:
    """The number of unknown tokens and of all text tokens, in rows that have the task template."""
    counts = Counter(chain.from_iterable(rows))
    control_count = sum(counts[token_id] for token_id in _get_control_token_ids(tokenizer))
    return counts[tokenizer.unk_token_id], counts.total() - control_count


def _count_characters(texts: Iterable[str]) -> int:
    return sum(map(len, texts))


def _get_control_token_ids(tokenizer: TokenizersBackend) -> list[Any]:
    """None for a token that the vocabulary lacks."""
    return [tokenizer.backend_tokenizer.token_to_id(token) for token in CONTROL_TOKENS]


def get_template(tokenizer: TokenizersBackend, text_count: int) -> list[list[int]]:
    """The ids that the tokenizer adds before, between and after `text_count` texts.

    A head that `Trainer` fine-tuned with a language model's tokenizer has line ends instead of the control tokens.
    """
    processor = tokenizer.backend_tokenizer.post_processor
    state = {} if processor is None else json.loads(processor.__getstate__())
    parts: list[list[int]] = [[]]
    for piece in state.get("single" if text_count == 1 else "pair", ()):
        if "Sequence" in piece:
            parts.append([])
        else:
            parts[-1] += state["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    if len(parts) != text_count + 1 or not all(parts[1:-1]):
        raise InputError("This tokenizer has no task template. Call add_task_tokens(model, tokenizer) first.")
    return parts if text_count == 2 else [parts[0], [], parts[1]]


def _get_text_length(tokenizer: TokenizersBackend, max_length: int, text_count: int) -> int:
    """The number of tokens that remain for `text_count` texts beside the template's."""
    template_length = sum(map(len, get_template(tokenizer, text_count)))
    if max_length < (minimum := template_length + text_count):
        raise InputError(f"{max_length=} is too small for the control tokens and text. Use at least {minimum}.")
    return max_length - template_length


def _truncate_longest_first(a: list[int], b: list[int], text_length: int) -> tuple[list[int], list[int]]:
    """The shorter sequence keeps up to half of `text_length` tokens, and the longer one gets the rest."""
    a_length = min(len(a), text_length // 2) if len(a) <= len(b) else text_length - min(len(b), text_length // 2)
    return a[:a_length], b[: text_length - a_length]


def _has_template(tokenizer: TokenizersBackend) -> bool:
    processor = tokenizer.backend_tokenizer.post_processor
    return processor is not None and EXTRACT.encode() in processor.__getstate__()


def keep_leading_space(tokenizer: TokenizersBackend) -> None:
    """Make the tokenizer decode a first word with the space before it, in place.

    The text-generation pipeline decodes the new tokens on their own, and appends the result to the prompt.
    """
    backend = tokenizer.backend_tokenizer
    if has_word_suffix(tokenizer):
        pattern = SPACED_TOKEN
    elif isinstance(backend.model, models.WordLevel):
        pattern = r"\S" if get_unit_pattern(tokenizer) == TOKENIZED_WORD else rf"{LETTER}|{UNKNOWN}"
    else:  # spaces are part of the tokens
        return
    _append_decoder(backend, decoders.Replace(Regex(rf"\A(?={pattern})"), " "))


def prepare_for_generation(tokenizer: TokenizersBackend) -> None:
    """Make a language model's tokenizer give `generate`'s text in the text-generation pipeline, in place."""
    backend = tokenizer.backend_tokenizer
    has_closed_vocabulary = get_unit_pattern(tokenizer) and not getattr(backend.model, "byte_fallback", False)
    if has_closed_vocabulary and not tokenizer.decode([tokenizer.unk_token_id], skip_special_tokens=True):
        # The pipeline skips special tokens, unless normalization rewrites them (see `wrap_backend`).
        rewrite = normalizers.Replace(Regex(rf"\A{UNKNOWN}\z"), f"{UNKNOWN}\r")
        backend.normalizer = normalizers.Sequence([backend.normalizer, rewrite])
        backend.decoder = decoders.Sequence([decoders.Replace(f"{UNKNOWN}\r", UNKNOWN), backend.decoder])
        backend.add_special_tokens([AddedToken(UNKNOWN, special=True, normalized=True)])
    keep_leading_space(tokenizer)
    if not _has_template(tokenizer):
        encoding.add_pair_template(tokenizer)


def prepare_for_tagging(tokenizer: TokenizersBackend) -> None:
    """Make a tagger's tokenizer give an entity's words in the token-classification pipeline, in place."""
    backend = tokenizer.backend_tokenizer
    if has_word_suffix(tokenizer):
        backend.decoder = build_entity_decoder()
    elif isinstance(backend.model, models.WordLevel):
        _append_decoder(backend, decoders.Replace(Regex(r"\A "), ""))


def normalize_whitespace(tokenizer: TokenizersBackend) -> None:
    """Make the tokenizer strip each text and read a run of spaces as one, in place. It decodes no leading space."""
    backend = tokenizer.backend_tokenizer
    steps = [
        normalizers.Replace(Regex(rf"(?:(?!\n){_WHITESPACE})+"), " "),
        # A lone line end, also in GPT-1's spelling, stays, since it is the content of an added token.
        normalizers.Replace(Regex(r"\A(?!\n(?:</w>)?\z)\s+|(?<=\S)\s+\z"), ""),
    ]
    if backend.normalizer is None or steps[0].__getstate__() not in backend.normalizer.__getstate__():
        backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    tokenizer.init_kwargs["independent_words"] = False
    _append_decoder(backend, decoders.Replace(Regex(r"\A "), ""))


def _append_decoder(backend: Tokenizer, step: decoders.Decoder) -> None:
    """`step` reads the fused text. A repeated call changes nothing."""
    if backend.decoder is None:  # transformers then joins the tokens with spaces
        return
    last_step = json.loads(backend.decoder.__getstate__()).get("decoders", [None])[-1]
    if last_step != json.loads(step.__getstate__()):
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), step])
