"""Every model class under an upstream `Trainer` or `Seq2SeqTrainer`, with upstream collators."""

import copy
from operator import itemgetter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import transformers.hyperparameter_search
from ecosystem import CLASSES, STORED, VARIANTS, build_case, save_upstream_gpt
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.loading.embeddings import add_pad_token
from hf_gpt1_lstm.models import modeling_utils
from hf_gpt1_lstm.models.modeling_decoder import SUPPRESSED_TOKEN_BIAS
from hf_gpt1_lstm.tokenization.templates import EXTRACT, remove_task_template
from hf_gpt1_lstm.training.loss_terms import log_loss_terms

ALL_CASES = pytest.mark.parametrize("name", CLASSES + VARIANTS)
LANGUAGE_MODELS = ["GPT1ForCausalLM", "LSTMForCausalLM"]
DECODERS = CLASSES[-2:]
HEADS = [name for name in CLASSES if name not in LANGUAGE_MODELS + DECODERS]


def apply_sgd_step(model, loss):
    """The weights that plain SGD gives, at the rate of `Case.build_trainer`."""
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model.state_dict()


@ALL_CASES
def test_gradient_accumulation_matches_one_batch(name, tmp_path):
    reference, accumulated = build_case(name), build_case(name)
    loss = reference.model.train()(**reference.collate()).loss
    result = accumulated.build_trainer(tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=3).train()
    assert_close(accumulated.model.state_dict(), apply_sgd_step(reference.model, loss))
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-4)


@ALL_CASES
def test_trainer_learns_evaluates_resumes_and_loads_best_model(name, tmp_path):
    arguments = {"max_steps": 4, "per_device_train_batch_size": 4, "optim": "adamw_torch", "learning_rate": 0.01}
    arguments |= {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    uninterrupted, resumed, predictions = build_case(name), build_case(name), []
    before = uninterrupted.model(**uninterrupted.collate()).loss.item()
    metrics = {"compute_metrics": lambda prediction: predictions.append(prediction.predictions) or {}}
    uninterrupted.build_trainer(tmp_path / "a", metrics, **arguments).train()
    output = uninterrupted.model.eval()(**uninterrupted.collate())
    assert output.loss < before
    assert isinstance(predictions[-1], np.ndarray) and predictions[-1].shape == output.logits.shape

    resumed.build_trainer(tmp_path / "b", **arguments).train(
        resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-2")
    )
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())

    # The worse checkpoint counts as the best, so that loading it changes the weights.
    best_case = build_case(name)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = best_case.build_trainer(tmp_path / "c", **arguments | best)
    trainer.train()
    saved = type(best_case.model).from_pretrained(tmp_path / "a" / "checkpoint-2")
    assert_close(best_case.model.state_dict(), saved.state_dict())
    assert best_case.model.lm_head.weight is best_case.model.get_input_embeddings().weight
    assert trainer.evaluate()["eval_loss"] == pytest.approx(saved(**best_case.collate()).loss.item(), rel=1e-4)


@pytest.mark.parametrize("name", DECODERS)
def test_seq2seq_trainer_predicts_with_beams(name, tmp_path):
    case = build_case(name)
    trainer = case.build_trainer(tmp_path, predict_with_generate=True, generation_num_beams=3, generation_max_length=6)
    source = {key: value for key, value in case.collate().items() if "label" not in key and "decoder" not in key}
    expected = case.model.generate(**source, num_beams=3, max_length=6)
    assert trainer.predict(case.rows).predictions[:, : expected.shape[1]].tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["LSTMForMultipleChoice", "GPT1ForTokenClassification", VARIANTS[0]])
def test_log_loss_terms_reaches_trackers(name, tmp_path):
    class Tracker(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            tracked.append(dict(logs))

    case, tracked = build_case(name), []
    expected = case.model(**case.collate())
    arguments = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "eval_strategy": "epoch"}
    arguments |= {"max_steps": 4, "logging_steps": 2, "learning_rate": 0}
    trainer = case.build_trainer(tmp_path, {"callbacks": [Tracker()]}, **arguments)
    log_loss_terms(trainer)
    trainer.train()
    for history in (tracked, trainer.state.log_history):
        for term in ("loss", "task_loss", "lm_loss"):
            assert [logs[term] for logs in history if term in logs] == pytest.approx([expected[term].item()] * 2, 1e-4)
    metrics = trainer.predict(case.rows).metrics
    for term in ("loss", "task_loss", "lm_loss"):
        assert metrics[f"test_{term}"] == tracked[0][f"eval_{term}"] == pytest.approx(expected[term].item(), rel=1e-4)
    assert not case.model._forward_hooks


def test_default_search_objective_excludes_loss_terms(tmp_path, monkeypatch):
    class SearchBackend(transformers.hyperparameter_search.HyperParamSearchBackendBase):
        def ensure_available(self):
            pass

        def run(self, trainer, n_trials, direction):
            return trainer.compute_objective(metrics)

    monkeypatch.setitem(transformers.hyperparameter_search.ALL_HYPERPARAMETER_SEARCH_BACKENDS, "optuna", SearchBackend)
    case = build_case("GPT1ForSequenceClassification")
    trainer = case.build_trainer(tmp_path)
    trainer.model_init = lambda: case.model
    log_loss_terms(trainer)
    metrics = {key: value for key, value in trainer.evaluate().items() if key.endswith("_loss")}
    assert len(metrics) == 3
    assert trainer.hyperparameter_search(backend="optuna") == metrics["eval_loss"]
    metrics["eval_accuracy"] = 0.75
    assert trainer.hyperparameter_search(backend="optuna") == 0.75
    assert trainer.hyperparameter_search(None, itemgetter("eval_lm_loss"), backend="optuna") == metrics["eval_lm_loss"]


@pytest.mark.parametrize("name", CLASSES[:-1])
def test_label_smoothing_matches_reference(name, tmp_path):
    fields = {"lm_coef": 0} if name in HEADS else {}
    reference, case = build_case(name, **fields), build_case(name, **fields)
    batch = reference.collate()
    labels = batch.pop("labels")
    logits = reference.model.train()(**batch).logits
    logits, labels = (logits[:, :-1], labels[:, 1:]) if name in LANGUAGE_MODELS else (logits, labels)
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=0.2)
    arguments = {"label_smoothing_factor": 0.2, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
    trainer = case.build_trainer(tmp_path, **arguments)
    trainer.train()
    assert_close(case.model.state_dict(), apply_sgd_step(reference.model, loss))
    assert isinstance(trainer.predict(case.rows).predictions, np.ndarray)


@pytest.mark.parametrize("name", HEADS + VARIANTS + DECODERS)
@pytest.mark.parametrize("mechanism", ["label_smoothing_factor", "compute_loss_func"])
def test_external_loss_is_rejected_for_composite_losses(name, mechanism, tmp_path):
    case = build_case(name)
    if name in DECODERS:
        case.model.lm_head.bias.data[-1] = SUPPRESSED_TOKEN_BIAS
    if mechanism == "compute_loss_func":
        trainer = case.build_trainer(
            tmp_path, {mechanism: lambda output, labels, num_items_in_batch: output.logits.sum()}
        )
    else:
        trainer = case.build_trainer(tmp_path, **{mechanism: 0.1})
    with pytest.raises(ValueError, match=mechanism):
        trainer.train()


def test_label_smoothing_rejects_padding_options(tmp_path):
    case = build_case("GPT1ForMultipleChoice", lm_coef=0)
    case.rows[0]["attention_mask"][1] = [0] * len(case.rows[0]["attention_mask"][1])
    with pytest.raises(ValueError, match="fully masked options"):
        case.build_trainer(tmp_path, label_smoothing_factor=0.1).train()


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.parametrize("options", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}])
def test_packed_batches_match_padded_batches(name, options, tmp_path):
    padded, packed = build_case(name), build_case(name)
    packed.collator = transformers.DataCollatorWithFlattening(**options)
    packed.build_trainer(tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=3).train()
    loss = padded.model.train()(**padded.collate()).loss
    assert_close(packed.model.state_dict(), apply_sgd_step(padded.model, loss))


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_no_label_spans_two_packed_sequences(name):
    case = build_case(name)
    packed = transformers.DataCollatorWithFlattening()(case.rows)
    assert_close(case.model(**packed | {"labels": packed["input_ids"]}).loss, case.model(**case.collate()).loss)


@pytest.mark.parametrize("options", [{"position_ids_start": 2}, {"return_position_ids": False, "return_seq_idx": True}])
def test_packed_batches_require_positions_from_zero(options):
    case = build_case("LSTMForCausalLM")
    with pytest.raises(ValueError, match="restart at 0"):
        case.model(**transformers.DataCollatorWithFlattening(**options)(case.rows))


@pytest.mark.parametrize("name", [*HEADS, *VARIANTS, DECODERS[0]])
def test_other_models_reject_packed_batches(name):
    case = build_case(name, **{"read_twice": False} if "Token" in name else {})
    rows = build_case("GPT1ForTokenClassification").rows
    with pytest.raises(ValueError, match="in a row"):
        case.model(**transformers.DataCollatorWithFlattening()(rows))


@pytest.mark.parametrize("name", ["LSTMForCausalLM", VARIANTS[0]])
def test_ignored_labels_do_not_reduce_loss(name, tmp_path):
    """The first label after left padding, and the labels of a summarizer's source."""
    case = build_case(name)
    expected = case.model(**case.collate()).loss.item()
    case.tokenizer.padding_side = "left" if name in LANGUAGE_MODELS else "right"
    case.rows = [{"input_ids": row["input_ids"]} for row in case.rows]
    case.collator = transformers.DataCollatorForLanguageModeling(case.tokenizer, mlm=False)
    assert case.build_trainer(tmp_path).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="too small"):
        case.build_trainer(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2).train()


@pytest.mark.parametrize("name", [name for name in CLASSES if name.startswith("GPT1")])
def test_token_type_ids_reach_gpt1(name, tmp_path):
    case = build_case(name)
    loss_without_types = case.model(**case.collate()).loss.item()
    case.rows = [row | {"token_type_ids": copy.deepcopy(row["attention_mask"])} for row in case.rows]
    expected = case.model(**case.collate()).loss.item()
    assert (
        case.build_trainer(tmp_path).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4) != loss_without_types
    )


def test_summarizer_keeps_eos_token_after_trainer(tmp_path):
    case = build_case(VARIANTS[0])
    trainer = case.build_trainer(tmp_path, {"processing_class": case.tokenizer})
    trainer.train()
    trainer.save_model()
    eos_token_ids = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    tokenizer = ours.load_tokenizer(tmp_path)
    assert np.ravel(eos_token_ids).tolist() == [tokenizer.convert_tokens_to_ids(EXTRACT)]
    assert tokenizer.decode(tokenizer.encode("a\nb"), skip_special_tokens=True) == "a\nb"
    remove_task_template(tokenizer)  # as training it as a language model does
    assert tokenizer.encode("\n") == [tokenizer.eos_token_id]


def compute_collated_logprob(model, tokenizer, texts):
    batch = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)([tokenizer(f"\n{t}") for t in texts])
    return -model(**batch, num_items_in_batch=1).loss.item()


@torch.no_grad()
def compute_unpadded_logprob(model, tokenizer, texts):
    """The sum over every token, unknown ones included."""
    rows = [tokenizer(f"\n{text}", return_tensors="pt").input_ids for text in texts]
    assert any(tokenizer.unk_token_id in ids for ids in rows)
    return -sum(F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum").item() for ids in rows)


@pytest.mark.parametrize("family", ["lstm", "gpt1"])
def test_add_pad_token_updates_stored_model(family, tmp_path, monkeypatch):
    directory, texts, warnings = STORED / f"lm-{family}", ["the zebra was dull", "the film"], []
    monkeypatch.setattr(modeling_utils.logger, "warning_once", warnings.append, raising=False)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(directory), ours.load_tokenizer(directory)
    expected = compute_unpadded_logprob(model, tokenizer, texts)
    assert compute_collated_logprob(model, tokenizer, texts) > expected + 1
    assert "add_pad_token" in warnings.pop()

    for _ in range(2):
        add_pad_token(model, tokenizer)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), ours.load_tokenizer(tmp_path)
    assert len(tokenizer) == model.config.vocab_size == len(ours.load_tokenizer(directory)) + 1
    assert compute_collated_logprob(model, tokenizer, texts) == pytest.approx(
        expected, rel=1e-5 if family == "lstm" else 0.01
    )
    assert not warnings


def test_gpt1_pad_token_never_encodes_text(tmp_path):
    upstream, texts = save_upstream_gpt(tmp_path), ["a 🙂 b \u200b c\u200b", "a"]
    model, tokenizer = ours.GPT1ForCausalLM.from_pretrained(tmp_path), ours.load_tokenizer(tmp_path)
    assert len(tokenizer) == upstream.config.vocab_size
    expected = compute_unpadded_logprob(model, tokenizer, texts)
    assert compute_collated_logprob(model, tokenizer, texts) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["lstm", "gpt1"])
def test_upstream_collator_counts_unknown_tokens(trained, family):
    directory, texts = trained("lm", family), ["the zebra was dull", "the film"]
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(directory), ours.load_tokenizer(directory)
    expected = compute_unpadded_logprob(model, tokenizer, texts)
    assert compute_collated_logprob(model, tokenizer, texts) == pytest.approx(expected, rel=1e-5)
