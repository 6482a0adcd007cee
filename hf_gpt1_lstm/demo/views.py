"""Each task's input fields and rendered result, independent of Gradio."""

import logging
import re
import sys
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any, Literal

import torch
from transformers import PreTrainedModel, StoppingCriteriaList, TokenizersBackend

from hf_gpt1_lstm import api
from hf_gpt1_lstm.api import markup
from hf_gpt1_lstm.errors import InputError

logger = logging.getLogger("hf_gpt1_lstm")

MAX_CHARACTERS, MAX_LINES, MAX_NEW_TOKENS, MAX_LABELS = 20_000, 32, 512, 20
# The messages of `predict` describe a list of rows, and each call from the page has one row.
MESSAGE_REPLACEMENTS = {
    r" The first is the list, item 1\.$": "",
    r"^1 of 1 rows were": "The text was",
    r"^1 of 1 rows are": "The text is",
    r"^1 of 1 rows have": "The text has",
    r"^(1 of 1 rows|the list(, item 1)?)": "The text",
    r"(?<=in )the list(, item 1)?": "the text",
}


@dataclass(frozen=True)
class LoadedModel:
    task: api.Task
    model: PreTrainedModel
    tokenizer: Any  # or a captioner's processor

    def predict(self, row: Any, **options: Any) -> dict[str, Any]:
        return api.predict(self.model, [row], tokenizer=self.tokenizer, **options)[0]


@dataclass(frozen=True)
class Field:
    label: str
    input_type: Literal["text", "image", "number"] = "text"
    hint: str | None = None
    slider_range: tuple[float, float, float, float] = (0, 1, 1, 0)  # minimum, maximum, step and default


@dataclass(frozen=True)
class View:
    """A form. `render` takes a value for each field and yields the result's parts, or versions if `is_streaming`."""

    action: str
    fields: list[Field]
    render: Callable[..., Iterator[str]]
    is_streaming: bool = False


def render_response(view: View, *values: Any) -> Iterator[str]:
    """Yield the result so far. A warning precedes the part that caused it, and an `InputError` replaces that part."""
    warning_handler = BufferingHandler(capacity=1000)
    warning_handler.setLevel(logging.WARNING)
    logger.addHandler(warning_handler)
    parts: list[str] = []
    try:
        for part in view.render(*values):
            parts += [_render_message("note", record.getMessage()) for record in warning_handler.buffer]
            warning_handler.flush()
            yield str(markup.render_document(*parts, part))
            if not view.is_streaming:
                parts.append(part)
    except InputError as error:
        yield str(markup.render_document(*parts, _render_message("problem", str(error), role="alert")))
    finally:
        logger.removeHandler(warning_handler)


def _render_message(css_class: str, message: str, **attributes: str) -> str:
    for pattern, replacement in MESSAGE_REPLACEMENTS.items():
        message = re.sub(pattern, replacement, message)
    return markup.render_block(css_class, message, **attributes)


def _validate_text(text: str | None, label: str, allow_blank: bool = False) -> str:
    text = text or ""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{label} has {len(text):,} characters, but the limit is {MAX_CHARACTERS:,}. Shorten it.")
    if not (text.strip() or allow_blank):
        raise InputError(f"{label} is empty. Type something there.")
    return text


def _split_lines(text: str | None, label: str) -> list[str]:
    lines = [line.strip() for line in _validate_text(text, label).split("\n") if line.strip()]
    if len(lines) > MAX_LINES:
        raise InputError(f"{label} has {len(lines)} lines, but the limit is {MAX_LINES}. Remove some.")
    return lines


def build_scoring_view(loaded: LoadedModel) -> View:
    def render(text: str) -> Iterator[str]:
        yield markup.render_comparison(
            api.score(loaded.model, loaded.tokenizer, _split_lines(text, "Text"), per="word")
        )

    return View("Score", [Field("Text", hint="Each line is scored alone, and the lines are compared.")], render)


def stream_continuation(
    model: PreTrainedModel, tokenizer: TokenizersBackend, prompt: str, **options: Any
) -> Generator[str]:
    """Yield the continuation so far after each token, and finally that of `generate`. Closing stops the model."""
    steps: SimpleQueue[list[int] | None] = SimpleQueue()
    is_closed = Event()

    def report_step(input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        steps.put(input_ids[0].tolist())
        return input_ids.new_full((1,), is_closed.is_set(), dtype=torch.bool)

    yield ""  # Gradio closes only a generator that has yielded
    with ThreadPoolExecutor(1) as pool:
        criteria = StoppingCriteriaList([report_step])
        future = pool.submit(api.generate, model, prompt, tokenizer=tokenizer, stopping_criteria=criteria, **options)
        future.add_done_callback(lambda _: steps.put(None))
        try:
            for token_count, ids in enumerate(iter(steps.get, None), 1):
                if token_count == 1 or steps.empty():  # a slow page skips to the newest text
                    yield api.decode_continuation(tokenizer, prompt, ids[:-token_count], ids[-token_count:])
            yield str(future.result()).removeprefix(prompt)
        finally:
            is_closed.set()


def build_generation_view(loaded: LoadedModel) -> View:
    positions = getattr(loaded.model.config, "max_position_embeddings", None) or sys.maxsize

    def render(prompt: str, temperature: float, token_count: float) -> Iterator[str]:
        prompt = _validate_text(prompt, "Prompt", allow_blank=True)
        prompt_length = len(api.encode_prompt(loaded.model, loaded.tokenizer, prompt))
        lengths = f"The model reads {positions:,} tokens and the prompt has {prompt_length:,}"
        if (remaining_length := positions - prompt_length) < 1:
            raise InputError(f"{lengths}. Shorten the prompt.")
        if token_count > remaining_length:
            logger.warning("%s, so New tokens is limited to %d.", lengths, remaining_length)
        options = {"temperature": temperature, "max_new_tokens": min(int(token_count), remaining_length)}
        with closing(stream_continuation(loaded.model, loaded.tokenizer, prompt, **options)) as texts:
            for continuation in texts:
                yield markup.render_answer(prompt, markup.render_element("span", "added", continuation))

    maximum, default = min(MAX_NEW_TOKENS, positions), min(api.DEFAULT_NEW_TOKENS, positions // 2)
    fields = [
        Field("Prompt"),
        Field("Temperature", "number", "0 takes the most probable token; above 0 samples.", (0, 2, 0.05, 0.8)),
        Field("New tokens", "number", "The maximum to generate.", (1, maximum, 1, default)),
    ]
    return View("Generate", fields, render, is_streaming=True)


def build_classification_view(loaded: LoadedModel) -> View:
    task: Any = loaded.task
    labels = [field.name.capitalize() for field in task.inputs]

    def render(*texts: str) -> Iterator[str]:
        record = loaded.predict(*task.build_rows_from_texts([*map(_validate_text, texts, labels, strict=True)]))
        if "probabilities" not in record:
            yield markup.render_answer(f"Score: {record['prediction']:.3f}")
            return
        ranked = sorted(record["probabilities"].items(), key=lambda item: -item[1])
        footer = [markup.render_block("aside", f"The most probable {MAX_LABELS} of {len(ranked):,} labels.")]
        parts = [markup.render_bars(ranked[:MAX_LABELS]), *(footer if len(ranked) > MAX_LABELS else [])]
        if isinstance(prediction := record["prediction"], list):
            legend = markup.render_block("aside", "Each label has its own probability, and applies above 50%.")
            parts[:0] = markup.render_answer(", ".join(prediction) or "No label applies."), legend
        yield markup.join_html(parts)

    return View("Predict", [*map(Field, labels)], render)


def build_multiple_choice_view(loaded: LoadedModel) -> View:
    def render(context: str, choices: str) -> Iterator[str]:
        context, options = _validate_text(context, "Context"), _split_lines(choices, "Choices")
        if len(options) < 2:
            raise InputError("Choices has one line. Enter at least two options, one on each line.")
        record = loaded.predict(*loaded.task.build_rows_from_texts([context, *options]))
        yield markup.render_bars(zip(options, record["probabilities"], strict=True))

    return View("Choose", [Field("Context"), Field("Choices", hint="One option a line.")], render)


def build_tagging_view(loaded: LoadedModel) -> View:
    def render(text: str) -> Iterator[str]:
        names = list((loaded.model.config.id2label or {}).values())
        for record in map(loaded.predict, _split_lines(text, "Text")):
            yield markup.render_tags(record["tokens"], record["prediction"], names)

    return View("Tag", [Field("Text", hint="One sentence a line. Spaces separate the words to tag.")], render)


def _render_generated_text(loaded: LoadedModel, source: Any) -> str:
    """The output for a text or an image and, from an attention decoder, its alignment."""
    record = loaded.predict(source, alignment=loaded.model.config.is_encoder_decoder)
    figure = record["alignment"].render() if "alignment" in record else ""
    return markup.join_html([markup.render_answer(record["prediction"]), figure])


def build_translation_view(loaded: LoadedModel) -> View:
    def render(text: str) -> Iterator[str]:
        return (_render_generated_text(loaded, line) for line in _split_lines(text, "Source"))

    return View("Translate", [Field("Source", hint="One sentence a line.")], render)


def build_summarization_view(loaded: LoadedModel) -> View:
    def render(text: str) -> Iterator[str]:
        yield _render_generated_text(loaded, _validate_text(text, "Source"))

    return View("Summarize", [Field("Source")], render)


def build_captioning_view(loaded: LoadedModel) -> View:
    def render(upload: str | None) -> Iterator[str]:
        if not upload:
            raise InputError("There is no image. Choose one.")
        # Decode it here: `predict` would read an uploaded table as a list of local files.
        image = api.ImageSource(Path(upload).name, Path(upload).read_bytes()).read()
        yield _render_generated_text(loaded, image)

    return View("Caption", [Field("Choose an image", "image")], render)


# By the task's `pipeline_tag`.
VIEW_BUILDERS: dict[str, list[Callable[[LoadedModel], View]]] = {
    "text-generation": [build_scoring_view, build_generation_view],
    "text-classification": [build_classification_view],
    "multiple-choice": [build_multiple_choice_view],
    "token-classification": [build_tagging_view],
    "translation": [build_translation_view],
    "summarization": [build_summarization_view],
    "image-to-text": [build_captioning_view],
}


def build_views(loaded: LoadedModel) -> list[View]:
    return [build_view(loaded) for build_view in VIEW_BUILDERS[loaded.task.pipeline_tag]]
