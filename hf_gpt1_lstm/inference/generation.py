"""Continuing a prompt. The decoding itself is transformers' `generate`."""

import math
from bisect import bisect_left
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase, StoppingCriteriaList

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.repetition import RepeatedPhrasePenalty
from hf_gpt1_lstm.inference.scoring import get_start_token_id, validate_text
from hf_gpt1_lstm.utils.global_state import use_eval_mode
from hf_gpt1_lstm.utils.messages import format_argument, format_count

DEFAULT_NEW_TOKENS = 64
# These replace the prompt, the other arguments or the text result.
UNSUPPORTED_OPTIONS = {"inputs", "input_ids", "inputs_embeds", "attention_mask", "token_healing"}
UNSUPPORTED_OPTIONS |= {"generation_config", "return_dict_in_generate"}
# Speculative sampling draws from the global RNG.
SPECULATIVE_OPTIONS = {"assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens"}
# Any of these replaces the default, which is greedy decoding with `RepeatedPhrasePenalty`.
DECODING_OPTIONS = {"do_sample", "no_repeat_ngram_size"}
SAMPLING_OPTIONS = {"top_k", "top_p"}


def generate_continuation(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    max_new_tokens: int | None,
    temperature: float | None,
    beams: int | None,
    seed: int | None,
    options: dict[str, Any],
) -> str | list[str]:
    """`prompt`, unchanged, followed by its continuation. A list of these if `num_return_sequences` exceeds 1."""
    max_positions, prompt_ids = _get_max_positions(model), encode_prompt(model, tokenizer, prompt)
    options = {name: value for name, value in options.items() if value is not None}
    is_default_decoding = temperature is None and not options.keys() & DECODING_OPTIONS
    options = _resolve_options(temperature, beams, options)
    options["max_new_tokens"] = _resolve_max_new_tokens(max_positions, len(prompt_ids), max_new_tokens, options)
    options.pop("max_length", None)
    options["logits_processor"] = LogitsProcessorList(options.get("logits_processor", ()))
    if options["do_sample"]:
        options["logits_processor"].append(_build_seeded_sampler(seed, model.device))
    elif is_default_decoding and options["num_beams"] == 1:
        options["logits_processor"].append(RepeatedPhrasePenalty(tokenizer, len(prompt_ids)))

    # transformers matches stop strings token by token, which misses spaces that only the decoder inserts.
    stop_strings = options.pop("stop_strings", [])
    stop_strings = [stop_strings] if isinstance(stop_strings, str) else list(map(validate_text, stop_strings))
    if "" in stop_strings:
        raise InputError(f"{format_argument('stop_strings')} has an empty string, which every text contains.")

    def has_stop_string(new_ids: list[int]) -> bool:
        text = decode_continuation(tokenizer, prompt, prompt_ids, new_ids)
        return any(stop_string in text for stop_string in stop_strings)

    def should_stop(input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return input_ids.new_tensor(list(map(has_stop_string, input_ids[:, len(prompt_ids) :].tolist()))).bool()

    if stop_strings:
        options["stopping_criteria"] = StoppingCriteriaList([*options.get("stopping_criteria", ()), should_stop])
    options.setdefault("pad_token_id", tokenizer.pad_token_id or 0)
    inputs = torch.tensor([prompt_ids], device=model.device)
    try:
        with use_eval_mode(model):
            output = model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
    except ValueError as error:  # how transformers reports an unknown or invalid option
        raise InputError(f"Invalid generation options: {error}") from error

    eos_token_id = options.get("eos_token_id", model.generation_config.eos_token_id)
    eos_ids = [] if eos_token_id is None else torch.as_tensor(eos_token_id).flatten().tolist()
    texts = []
    for row in output[:, len(prompt_ids) :].tolist():
        new_ids = _remove_padding(tokenizer, row, eos_ids)
        if stop_strings:
            length = bisect_left(range(len(new_ids)), True, key=lambda n: has_stop_string(new_ids[:n]))
            new_ids = new_ids[:length]
        texts.append(prompt + decode_continuation(tokenizer, prompt, prompt_ids, new_ids))
    return texts if len(texts) > 1 else texts[0]


def encode_prompt(model: Any, tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    prompt_ids = tokenizer(validate_text(prompt), verbose=False)["input_ids"]
    # A recurrent model is trained with the start token before every line.
    needs_start_token = _get_max_positions(model) == math.inf or not prompt_ids
    return [get_start_token_id(tokenizer), *prompt_ids] if needs_start_token else prompt_ids


def decode_continuation(
    tokenizer: PreTrainedTokenizerBase, prompt: str, prompt_ids: list[int], new_ids: list[int]
) -> str:
    """The text to append to `prompt`. A token's spacing depends on the previous one, so all are decoded together."""
    prefix, text = tokenizer.batch_decode([prompt_ids, prompt_ids + new_ids])
    if not text.startswith(prefix):  # the decoder changed the prompt's spacing
        text = f"{prefix} {tokenizer.batch_decode([new_ids])[0].lstrip(' ')}"
    continuation = text.removeprefix(prefix)
    # A vocabulary without a space token did not encode the prompt's trailing space.
    is_space_redundant = not prompt[-1:].strip() and not prefix[-1:].isspace()
    return continuation.removeprefix(" ") if is_space_redundant else continuation


def _get_max_positions(model: Any) -> float:
    return getattr(model.config, "max_position_embeddings", None) or math.inf


def _resolve_options(temperature: float | None, beams: int | None, options: dict[str, Any]) -> dict[str, Any]:
    """Merge our arguments with transformers'. Raise `InputError` where one would be overridden or ignored."""
    options = dict(options)
    if not 0 <= (temperature or 0) < math.inf:
        raise InputError(f"temperature is {temperature}, but must be a finite number of at least 0.")
    if (beam_count := options.setdefault("num_beams", 1 if beams is None else beams)) < 1:
        raise InputError(f"beams is {beam_count}, but must be at least 1.")
    if beams not in (None, beam_count):
        raise InputError(f"beams={beams} contradicts num_beams={beam_count}. Pass only one of them.")
    _validate_ranges(options)
    sampling_names = options.keys() & SAMPLING_OPTIONS
    if beam_count == 1 and options.get("num_return_sequences", 1) > 1:
        sampling_names.add("num_return_sequences")
    implies_sampling = sampling_names if temperature is None else temperature
    do_sample = options["do_sample"] = bool(options.get("do_sample", implies_sampling))
    if sampling_names and temperature == 0:
        name, greedy = format_argument(min(sampling_names)), format_argument("temperature", 0)
        raise InputError(f"{name} needs sampling, but {greedy} is greedy decoding. Raise the temperature, or omit it.")
    if temperature is not None and do_sample != (temperature > 0):
        raise InputError(f"temperature={temperature} contradicts do_sample={do_sample}. Pass only one of them.")
    if temperature:
        options["temperature"] = float(temperature)
    if "repetition_penalty" in options:  # transformers rejects an int
        options["repetition_penalty"] = float(options["repetition_penalty"])
    for name in options.keys() & (UNSUPPORTED_OPTIONS | (SPECULATIVE_OPTIONS if do_sample else set())):
        if options[name] is not False:
            raise InputError(f"The option {name} is not supported here. Call `model.generate` to use it.")

    config = GenerationConfig()
    vars(config).update({name: value for name, value in options.items() if hasattr(config, name)})
    try:
        config.validate(strict=True)
    except ValueError as error:
        raise InputError(f"Invalid generation options: {error}") from error
    return options


def _validate_ranges(options: dict[str, Any]) -> None:
    for name, is_valid, expected in (
        ("top_k", lambda value: value >= 0, "at least 0"),
        ("top_p", lambda value: 0 <= value <= 1, "from 0 to 1"),
        ("repetition_penalty", lambda value: 0 < value < math.inf, "a finite number above 0"),
        ("num_return_sequences", lambda value: value >= 1, "at least 1"),
    ):
        if name in options and not (isinstance(options[name], Real) and is_valid(options[name])):
            raise InputError(f"{format_argument(name)} is {options[name]!r}, but must be {expected}.")


def _resolve_max_new_tokens(max_positions: float, prompt_length: int, max_new_tokens: int | None, options: dict) -> int:
    name = format_argument("max_new_tokens")
    if (max_length := options.get("max_length")) is not None:
        if max_new_tokens is not None:
            raise InputError(f"Both max_length and {name} are set. Pass only one of them.")
        if max_length <= prompt_length:
            raise InputError(f"max_length={max_length} must exceed the prompt's length of {prompt_length} tokens.")
        max_new_tokens = max_length - prompt_length
    min_new_tokens = max(1, options.get("min_new_tokens", 0), options.get("min_length", 0) - prompt_length)
    if max_new_tokens is None:
        max_new_tokens = max(min_new_tokens, int(min(DEFAULT_NEW_TOKENS, max_positions - prompt_length)))
    if max_new_tokens < min_new_tokens:
        raise InputError(f"{name} is {max_new_tokens}, but must be at least {min_new_tokens}.")
    if prompt_length + max_new_tokens > max_positions:
        raise InputError(
            f"The prompt has {format_count(prompt_length, 'tokens')} and {name} is {max_new_tokens}, but this "
            f"model has {max_positions} positions. Shorten the prompt or lower {name}."
        )
    return max_new_tokens


def _build_seeded_sampler(seed: int | None, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor that makes `generate` sample from a private generator, which it has no argument for.

    The processor returns a tensor subclass. The scores keep that type until they reach `torch.multinomial`.
    """
    generator = torch.Generator(device)
    generator.manual_seed(generator.seed() if seed is None else seed)

    class SeededScores(Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.multinomial:
                return function(args[0].as_subclass(Tensor), *args[1:], **kwargs or {}, generator=generator)
            return super().__torch_function__(function, types, args, kwargs)

    return lambda input_ids, scores: scores.as_subclass(SeededScores)


def _remove_padding(tokenizer: PreTrainedTokenizerBase, ids: list[int], eos_ids: list[int]) -> list[int]:
    """Truncate after the first end token, or before it if it is a marker such as <|endoftext|> and not text."""
    for index, token_id in enumerate(ids):
        if token_id in eos_ids:
            return ids[: index + bool(tokenizer.decode([token_id], skip_special_tokens=True))]
    return [token_id for token_id in ids if token_id >= 0]  # beam search pads with -1 if there is no end token
