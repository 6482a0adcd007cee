"""Scores against a reference implementation, one sentence at a time."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from hf_gpt1_lstm import InputError, evaluate, iter_scores, rank, score
from hf_gpt1_lstm.data.sources import TextRow
from hf_gpt1_lstm.inference import forward_passes, scoring
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

LINES = ["the soup was great", "", "the soup was dull", "the soup", "a zebra was great", "  ", "the soup was great"]


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer(tiny.task_rows("lm"), "word", min_count=1)


def build_model(family, tokenizer, positions=32):
    if family == "gpt2":
        torch.manual_seed(0)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": positions, "initializer_range": 0.3}
        return GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)).eval()
    fields = {"n_positions": positions} if family == "gpt1" else {}
    return tiny.model(family, "ForCausalLM", vocab_size=len(tokenizer), **fields)


@torch.no_grad()
def compute_reference_logprobs(model, ids):
    """The log-probability of each token after the first."""
    if len(ids) < 2:
        return []
    logprobs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(dim=-1)
    return [logprobs[position, token].item() for position, token in enumerate(ids[1:])]


@pytest.mark.parametrize("family", ["gpt1", "lstm", "gpt2"])
@pytest.mark.parametrize("batch_size", [None, 1, 3])
@pytest.mark.parametrize(("context", "end"), [("", False), ("", True), ("the film was", False), ("the film ", True)])
def test_scores_match_reference_implementation(tokenizer, family, batch_size, context, end):
    model = build_model(family, tokenizer)
    scores = score(model, tokenizer, LINES, context=context, end=end, batch_size=batch_size)
    assert [record.text for record in scores] == LINES
    context_ids = tokenizer.encode(context)
    for record in scores:
        ids = tokenizer.encode(record.text) + [tokenizer.eos_token_id] * end
        expected = compute_reference_logprobs(model, [tokenizer.bos_token_id, *context_ids, *ids])[len(context_ids) :]
        assert (record.tokens, record.unknown) == (len(ids), 2 * ("zebra" in record.text))
        total = sum(expected) + record.unknown * math.log(1e-100)
        assert record.logprob == pytest.approx(total, abs=1e-4)
        assert record.perplexity == (pytest.approx(math.exp(-total / len(ids)), rel=1e-4) if ids else None)


@pytest.mark.parametrize("family", ["gpt1", "gpt2"])
@pytest.mark.parametrize("length", [7, 8, 9, 12, 13, 30])
def test_long_line_is_scored_with_sliding_window(tokenizer, family, length):
    model = build_model(family, tokenizer, positions=8)
    line = " ".join(random.Random(length).choices(tiny.THINGS, k=length))
    ids = [tokenizer.bos_token_id, *tokenizer.encode(line)]
    # Token t is scored in the first window, of those that start every 4 tokens, that reaches it.
    expected = [
        compute_reference_logprobs(model, ids[max(0, -(-(t - 8) // 4) * 4) : t + 1])[-1] for t in range(1, len(ids))
    ]
    (record,) = score(model, tokenizer, [line], per="token")
    assert [span.logprob for span in record.spans] == pytest.approx(expected, abs=1e-4)
    head, tail = line.rsplit(" ", 1)
    assert score(model, tokenizer, [tail], context=head)[0].logprob == pytest.approx(expected[-1], abs=1e-4)


def test_recurrent_state_is_carried_across_chunks(tokenizer, monkeypatch):
    monkeypatch.setattr(forward_passes, "RECURRENT_CHUNK_TOKENS", 4)
    model, line = build_model("lstm", tokenizer), "the soup was great " * 3
    expected = compute_reference_logprobs(model, [tokenizer.bos_token_id, *tokenizer.encode("the film " + line)])[2:]
    assert score(model, tokenizer, [line], context="the film")[0].logprob == pytest.approx(sum(expected), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_perplexity_counts_every_token_and_line_end_once(tokenizer, family, batch_size, monkeypatch):
    monkeypatch.setattr(forward_passes, "RECURRENT_CHUNK_TOKENS", 5)
    model = build_model(family, tokenizer)
    expected = compute_reference_logprobs(model, tokenizer.encode("\n" + "\n".join(LINES) + "\n"))
    metrics = evaluate(model, LINES, tokenizer=tokenizer, batch_size=batch_size)
    perplexity = pytest.approx(math.exp(-sum(expected) / 25), rel=1e-4)
    assert metrics == {"perplexity": perplexity, "oov_rate": 2 / 18, "tokens": 25}


@pytest.mark.parametrize(
    ("vocabulary", "line", "words"),
    [
        ("bpe", " The  naïve cat, 🙂 sat ", ["The", "naïve", "cat,", "🙂", "sat"]),
        ("char", "the cat  sat", ["the", "cat", "sat"]),
        ("char", "他说OK。", ["他", "说", "OK", "。"]),
    ],
)
@pytest.mark.parametrize("context", ["", "the cat"])
def test_word_spans_have_offsets_and_sum_to_logprob(vocabulary, line, words, context):
    tokenizer = build_tokenizer(["the cat sat", "他说OK。"] * 3, vocabulary)
    # With the correction, the context's last word takes its boundary.
    options = {"per": "word", "end": True, "context": context, "word_boundary": not context}
    (record,) = score(build_model("lstm", tokenizer), tokenizer, [line], **options)
    assert [span.text for span in record.spans] == [*words, ""]
    assert all(line[span.start : span.end] == span.text for span in record.spans)
    assert sum(span.surprisal for span in record.spans) == pytest.approx(-record.logprob / math.log(2))


def test_shared_prefix_is_computed_once(tokenizer):
    model, token_counts = build_model("gpt1", tokenizer), []
    model.transformer.h[0].mlp.register_forward_hook(
        lambda _, args, output: token_counts.append(output.shape[:-1].numel())
    )
    score(model, tokenizer, ["the soup was great", "the film was dull", "the soup was poor"], context="the book")
    assert token_counts == [len(["<s>", "the", "book", "the", "soup", "was", "film", "was"])]


def test_rank_sorts_by_logprob_with_blank_lines_last(tokenizer):
    ranked = rank(build_model("lstm", tokenizer), tokenizer, LINES, end=False)
    logprobs = [record.logprob for record in ranked[:-2]]
    assert logprobs == sorted(logprobs, reverse=True)
    assert [record.text for record in ranked[-2:]] == ["", "  "]


def test_scoring_streams_and_leaves_the_model_in_training_mode(tokenizer, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_CHARACTERS", 100)
    model = tiny.model("lstm", "ForCausalLM", vocab_size=len(tokenizer), dropout=0.5).train()
    lines = iter(["the soup"] * 10_000)
    first = next(iter_scores(model, tokenizer, lines))
    assert len(list(lines)) >= 9000
    assert model.training
    assert first.logprob == pytest.approx(score(model.eval(), tokenizer, ["the soup"])[0].logprob)


def test_non_string_text_raises_input_error(tokenizer):
    with pytest.raises(InputError, match="None"):
        scoring.rank(build_model("lstm", tokenizer), tokenizer, ["the soup", None])


@pytest.mark.parametrize("family", ["gpt1", "lstm", "gpt2"])
@pytest.mark.parametrize("recurrent_chunk", [3, 2048])
@torch.no_grad()
def test_entropy_matches_the_categorical_distribution(family, recurrent_chunk, monkeypatch):
    monkeypatch.setattr(forward_passes, "RECURRENT_CHUNK_TOKENS", recurrent_chunk)
    monkeypatch.setattr(forward_passes, "MAX_CHUNK_LOGITS", 50)
    tokenizer = build_tokenizer(["the cat sat"] * 3, "char")
    model = build_model(family, tokenizer)
    logits = model(torch.tensor([tokenizer.encode("\nthe cat sat")])).logits[0]
    expected = (torch.distributions.Categorical(logits=logits).entropy() / math.log(2)).tolist()
    tokens, blank, _ = score(model, tokenizer, ["cat sat", "", "cat"], context="the", per="token", end=True)
    assert [span.entropy for span in tokens.spans] == pytest.approx(expected[3:], abs=1e-4)
    assert [span.entropy for span in blank.spans] == pytest.approx(expected[3:4], abs=1e-4)
    words, blank = score(model, tokenizer, ["the cat sat", ""], per="word")
    assert [span.entropy for span in words.spans] == pytest.approx([expected[i] for i in (0, 4, 8)], abs=1e-4)
    assert blank.spans == ()


def test_each_text_can_have_its_own_context_and_columns(tokenizer):
    model, contexts = build_model("gpt1", tokenizer), ["the soup", "", "the film was"]
    expected = [score(model, tokenizer, ["great"], context=context)[0].logprob for context in contexts]
    rows = [TextRow("great", context, {"id": index, "tokens": "x"}) for index, context in enumerate(contexts)]
    from_rows = list(scoring.iter_scores(model, tokenizer, rows))
    for records in (from_rows, score(model, tokenizer, ["great"] * 3, context=contexts)):
        assert [record.logprob for record in records] == pytest.approx(expected, abs=1e-4)
    assert from_rows[2].to_dict().items() >= {"id": 2, "input_tokens": "x", "tokens": 1}.items()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["a", "b"], {"context": ["c"]}, "more texts"),
        (["a"], {"context": ["c", "d"]}, "more items"),
        ([TextRow("a", "c")], {"context": "d"}, "'context' column"),
        (["a"], {"contxt": "c"}, "no option 'contxt'"),
        (["a"], {"batch_size": 0}, "at least 1"),
    ],
)
def test_invalid_options_raise_input_error(tokenizer, rows, options, message):
    with pytest.raises(InputError, match=message):
        list(scoring.iter_scores(build_model("lstm", tokenizer), tokenizer, rows, **options))


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_threads_can_share_a_model_and_tokenizer(tokenizer, family):
    dropout = {"dropout" if family == "lstm" else "resid_pdrop": 0.5}
    model = tiny.model(family, "ForCausalLM", vocab_size=len(tokenizer), **dropout).train()
    tokenizer(LINES, truncation=True, max_length=2, padding=True)  # leaves both settings on the backend
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: score(model, tokenizer, LINES, per="word"), range(24)))
    assert results == [score(model, tokenizer, LINES, per="word")] * 24
    assert model.training
