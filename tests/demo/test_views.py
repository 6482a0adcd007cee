"""Each view shows what the Python functions give."""

import base64
import io
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.demo.views import VIEW_BUILDERS, LoadedModel, build_views, render_response, stream_continuation
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.tasks.registry import TASKS, load_task_model
from hf_gpt1_lstm.utils import markup

STORED = Path(__file__).parents[1] / "fixtures/format-1"
TEXT = "the soup was dull"


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.tags = [], []
        self.feed(html)

    def handle_data(self, data):
        self.texts.append(data)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


def render_view(name, *values):
    [html] = build_views(LoadedModel(*load_task_model(STORED / name)))[0].render(*values)
    return ParsedHtml(html)


def predict_row(name, row):
    return ours.predict(STORED / name, [row])[0]


def test_every_task_has_a_view():
    assert {task.pipeline_tag for task in TASKS.values()} == VIEW_BUILDERS.keys()


@given(st.text(st.sampled_from([*"<>&\"'/=; b", "é"]), min_size=1))
@settings(derandomize=True, max_examples=50)
def test_markup_escapes_text(text):
    for html in (
        markup.render_bars([(text, 0.5)]),
        markup.render_tags([text], [text], [text]),
        markup.render_answer(text),
    ):
        parsed = ParsedHtml(html)
        assert parsed.texts[0] == text and {tag for tag, _ in parsed.tags} == {"div"}


@pytest.mark.parametrize(
    ("lines", "differing_words"),
    [
        ([TEXT], []),
        ([TEXT, "the soup was great"], ["dull", "great"]),
        ([TEXT, "the soup"], ["was"]),
        ([TEXT, TEXT], []),
    ],
)
def test_scoring_view_marks_most_probable_line_and_first_difference(lines, differing_words):
    scores = ours.score(STORED / "lm-lstm", None, lines, per="word")
    html = markup.render_comparison(scores)
    assert re.findall(r'differing"[^>]*><div class="text">(\w+)', html) == differing_words
    logprobs = [f"{score.logprob:.2f}" for score in scores]
    expected = [logprob for logprob in logprobs if logprob == max(logprobs, key=float) and len(lines) > 1]
    assert re.findall(r'class="line best".*?Log-probability (\S+)\.', html) == expected
    assert ("Tied" in html) == (len(expected) > 1)


def test_multiple_choice_view_keeps_option_order():
    first, second = predict_row("multiple-choice-gpt1", (TEXT, ["dull", "great"]))["probabilities"]
    texts = render_view("multiple-choice-gpt1", TEXT, "dull\r\n\n great \n").texts
    assert texts == ["dull", f"{first:.1%}", "great", f"{second:.1%}"]


def test_tagging_view_shows_tag_per_word():
    texts = render_view("tagging-lstm", TEXT).texts
    assert texts[::2] == TEXT.split() and texts[1::2] == predict_row("tagging-lstm", TEXT.split())["prediction"]


def test_translation_view_shows_weights_without_end_tokens():
    [record] = ours.predict(STORED / "translation-lstm", [TEXT], alignment=True)
    source, target, weights = (record["alignment"][key] for key in ("source", "target", "weights"))
    row_count, parsed = len(target) - target.count("</s>"), render_view("translation-lstm", TEXT)
    assert source[-1] == "</s>" and parsed.texts[:-3] == [record["prediction"], *TEXT.split(), *target[:row_count]]
    image = Image.open(io.BytesIO(base64.b64decode(dict(parsed.tags)["img"]["src"].partition(",")[2])))
    np.testing.assert_allclose(np.asarray(image)[..., 3] / 255, np.array(weights)[:row_count, :-1], atol=0.002)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("classification-lstm", ["dull " * 3000], "The text was truncated"),
        ("classification-lstm", ["😀 🎉"], "100% of the tokens in the text are unknown"),
        ("multiple-choice-gpt1", ["dull " * 99, "dull\ngreat"], "The text was truncated"),
        ("summarization-gpt1", ["dull " * 99], "The text was truncated"),
        ("translation-lstm", [f"{TEXT}\n\n{'dull ' * 9}"], "The text is longer"),
    ],
)
def test_messages_describe_the_text(name, values, message):
    *_, html = render_response(build_views(LoadedModel(*load_task_model(STORED / name)))[0], *values)
    assert message in html and not re.search(r"the list|\d rows|The first is", html)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("similarity-gpt1", [TEXT, " \n"], "Sentence2 is empty"),
        ("multiple-choice-gpt1", [TEXT, "dull\n"], "at least two options"),
        ("lm-lstm", ["a" * 20_001], "20,001 characters"),
        ("translation-lstm", ["a\n" * 33], "33 lines"),
        ("captioning-resnet", [None], "no image"),
    ],
)
def test_views_reject_invalid_input(name, values, message):
    with pytest.raises(InputError, match=message):
        render_view(name, *values)


def test_stream_continuation_matches_generate_and_stops_on_close():
    tokenizer = ours.load_tokenizer(STORED / "lm-lstm")
    model, forward_calls = tiny.model("lstm", "ForCausalLM", vocab_size=len(tokenizer)), []
    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": 0}
    *partial_texts, last = stream_continuation(model, tokenizer, "The soup", **options)
    assert "The soup" + last == ours.generate(model, "The soup", tokenizer=tokenizer, **options)
    assert partial_texts and all(last.startswith(text) for text in partial_texts)

    model.register_forward_hook(lambda *_: forward_calls.append(1))
    texts = stream_continuation(model, tokenizer, "The soup", max_new_tokens=20_000)
    assert next(texts) == "" and not forward_calls
    next(texts)
    texts.close()
    assert 0 < len(forward_calls) < 20_000
