"""The heads against a reference computation: one unpadded row at a time, with full logits."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import OpenAIGPTConfig, OpenAIGPTModel

pytestmark = pytest.mark.parametrize("family", ["gpt1", "lstm"])


def compute_reference(model, row):
    """The state at `extract` and the row's mean next-token loss. GPT-1 runs as the upstream class."""
    ids = torch.tensor([row])
    if model.config.model_type == "gpt1":
        upstream = OpenAIGPTModel(OpenAIGPTConfig.from_dict(model.config.to_dict())).eval()
        states = torch.func.functional_call(upstream, dict(model.transformer.named_parameters()), ids)[0][0]
    else:
        states = model.rnn(ids)[0][0]
    return states[-1], F.cross_entropy(model.lm_head(states[:-1]), ids[0, 1:])


def assert_same_training(model, output, task_loss, lm_loss):
    assert_close((output.task_loss, output.lm_loss), (task_loss, lm_loss), atol=1e-5, rtol=1e-4)
    losses = output.loss, task_loss + 0.5 * lm_loss
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), atol=5e-5, rtol=1e-3)


def swap_texts(row):
    middle = row.index(tiny.DELIMITER)
    return [tiny.START, *row[middle + 1 : -1], tiny.DELIMITER, *row[1:middle], tiny.EXTRACT]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("most", [6, 150])
def test_multiple_choice(family, training, most):
    model, questions = tiny.model(family, "ForMultipleChoice").train(training), tiny.questions(1, max_count=most)
    labels = torch.tensor([len(options) - 1 for options in questions])
    task_losses, lm_losses = [], []
    for options, label in zip(questions, labels, strict=True):
        states, losses = map(torch.stack, zip(*(compute_reference(model, row) for row in options), strict=True))
        task_losses.append(F.cross_entropy(model.score(states)[:, 0], label))
        lm_losses.append(losses.mean())
    inputs = tiny.pad_options(questions)
    output = model(**inputs, labels=labels)
    assert_same_training(model, output, torch.stack(task_losses).mean(), torch.stack(lm_losses).mean())
    is_masked = ~inputs["attention_mask"].any(dim=-1)
    assert is_masked.any() and not output.logits.softmax(dim=1)[is_masked].any()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pooling", [None, "sum", "concat"])
def test_classification_and_similarity(family, pooling, side):
    fields = {"task_format": "similarity", "similarity_pooling": pooling} if pooling else {}
    model, rows = tiny.model(family, "ForSequenceClassification", num_labels=3, **fields).train(), tiny.pairs(2)
    labels = torch.tensor([0, 1, 2, 1, 0])
    pooled, lm_losses = [], []
    for row in rows:
        orders = [row, swap_texts(row)] if pooling else [row]
        states, losses = zip(*(compute_reference(model, order) for order in orders), strict=True)
        pooled.append(torch.cat(states) if pooling == "concat" else sum(states))
        lm_losses += losses
    task_loss = F.cross_entropy(model.score(torch.stack(pooled)), labels)
    assert_same_training(model, model(**tiny.pad(rows, side), labels=labels), task_loss, torch.stack(lm_losses).mean())


def test_summed_similarity_is_symmetric(family):
    model, rows = tiny.model(family, "ForSequenceClassification", task_format="similarity"), tiny.pairs(4)
    assert_close(model(**tiny.pad(rows)).logits, model(**tiny.pad([swap_texts(row) for row in rows])).logits)


def test_regression_loss_uses_standardized_scores(family):
    unscaled = tiny.model(family, "ForSequenceClassification", num_labels=1)
    scaled = tiny.model(family, "ForSequenceClassification", num_labels=1, score_mean=50, score_std=20)
    inputs, scores = tiny.pad(tiny.pairs(0)), torch.tensor([0.5, -1, 2, 0, 1])
    output = unscaled(**inputs, labels=scores)
    assert_close(output.task_loss, F.mse_loss(output.logits[:, 0], scores))
    assert_close(scaled(**inputs).logits, 50 + 20 * output.logits)
    assert_close(scaled(**inputs, labels=50 + 20 * scores).loss, output.loss)


def test_multi_label_loss_is_binary_cross_entropy(family):
    model = tiny.model(family, "ForSequenceClassification", problem_type="multi_label_classification")
    labels = torch.tensor([[1.0, 0], [0, 0], [1, 1], [0, 1], [1, 0]])
    output = model(**tiny.pad(tiny.pairs(0)), labels=labels)
    assert_close(output.task_loss, F.binary_cross_entropy_with_logits(output.logits, labels))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_distribution", [False, True])
def test_label_smoothing_and_target_distributions(family, training, is_distribution):
    fields = {"num_labels": 3, "problem_type": "single_label_classification", "label_smoothing": 0.2}
    model, inputs = tiny.model(family, "ForSequenceClassification", **fields).train(training), tiny.pad(tiny.pairs(0))
    labels = torch.arange(15.0).sin().view(5, 3).softmax(dim=1) if is_distribution else torch.tensor([0, 1, -100, 2, 0])
    output = model(**inputs, labels=labels)
    assert_close(output.task_loss, F.cross_entropy(output.logits, labels, label_smoothing=0.2 * training))
    accumulated = model(**inputs, labels=labels, num_items_in_batch=2 * (labels != -100).sum())
    assert_close(2 * accumulated.loss, output.loss)


def test_label_smoothing_omits_masked_options(family):
    model, questions = tiny.model(family, "ForMultipleChoice", label_smoothing=0.2).train(), tiny.questions(1)
    output = model(**tiny.pad_options(questions), labels=torch.zeros(len(questions), dtype=torch.long))
    rows = (logits[: len(options)] for logits, options in zip(output.logits, questions, strict=True))
    losses = [F.cross_entropy(logits, torch.tensor(0), label_smoothing=0.2) for logits in rows]
    assert_close(output.task_loss, torch.stack(losses).mean())


def test_without_a_mask_trailing_pad_tokens_are_padding(family):
    model, inputs = tiny.model(family, "ForSequenceClassification", pad_token_id=7), tiny.pad(tiny.pairs(0))
    assert_close(model(inputs["input_ids"]).logits, model(**inputs).logits)


def test_lm_head_is_skipped_when_lm_coef_is_zero(family):
    inputs = tiny.pad(tiny.pairs(0)) | {"labels": torch.zeros(5, dtype=torch.long)}
    for coef in (0, 0.5):
        model, calls = tiny.model(family, "ForSequenceClassification", lm_coef=coef).train(), []
        model.lm_head.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        model(**inputs)
        assert bool(calls) == bool(coef)


def test_return_logits_false_keeps_the_loss_and_gradients(family):
    model, ids = tiny.model(family, "ForCausalLM").train(), torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    fused, full = model(ids, labels=ids, return_logits=False), model(ids, labels=ids)
    assert fused.logits is None
    expected = F.cross_entropy(full.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert_close((fused.loss, full.loss), (expected, expected))
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (fused.loss, expected)))


@pytest.mark.parametrize("num_items_in_batch", [None, torch.tensor(1)])
def test_regression_counts_a_score_of_minus_100(family, num_items_in_batch):
    model, scores = tiny.model(family, "ForSequenceClassification", num_labels=1), torch.tensor([-100.0, 1.0])
    output = model(**tiny.pad(tiny.pairs(0, count=2)), labels=scores, num_items_in_batch=num_items_in_batch)
    assert_close(output.task_loss, F.mse_loss(output.logits[:, 0], scores))


def test_label_smoothing_is_rejected_where_trainer_would_not_shift_labels(family):
    model, inputs = tiny.model(family, "ForCausalLM"), {"input_ids": torch.tensor([[1, 2]]), "num_items_in_batch": 1}
    assert model(**inputs).logits is not None
    with pytest.raises(ValueError, match="unshifted"):
        type("Subclass", (type(model),), {"__module__": __name__})(model.config)(**inputs)


def test_task_format_accepts_new_tasks_and_rejects_misspelled_ones(family):
    assert tiny.config(family, task_format="relevance").task_format == "relevance"
    with pytest.raises(Exception, match="Did you mean 'summarization'"):
        tiny.config(family, task_format="summarisation")
