"""The contract of every model class, in every execution mode."""

import pytest
import tiny
import torch
import transformers
from models import execution_modes
from models.execution_modes import CPU_KERNEL_MODES, ENCODER_DECODERS, GENERAL_MODES, LANGUAGE_MODELS, MODELS
from torch.testing import assert_close

TOLERANCES = {"atol": 2e-5, "rtol": 1e-4}
TASK_HEADS = ["ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification"]
MODES = GENERAL_MODES + CPU_KERNEL_MODES


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_training_step_matches_eager(name, mode):
    execution_modes.check_training_step(name, mode, "cpu")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LANGUAGE_MODELS + ENCODER_DECODERS)
def test_cached_decoding_matches_uncached(name, mode):
    execution_modes.check_cached_decoding(name, mode, "cpu")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_packed_sequences_match_padded(name, mode):
    execution_modes.check_packed_sequences(name, mode, "cpu")


@pytest.mark.parametrize("name", [name for name in MODELS if "Classification" in name or "Conditional" in name])
def test_models_with_one_example_per_row_reject_packed_sequences(name):
    inputs = {key: value for key, value in execution_modes.build_batch(name).items() if key != "attention_mask"}
    with pytest.raises(ValueError, match="one example per row"):
        execution_modes.build_model(name)(**inputs, position_ids=torch.tensor([[0, 1, 2, 0, 1]]))


@pytest.mark.parametrize("name", LANGUAGE_MODELS + ENCODER_DECODERS)
def test_checkpointing_saves_fewer_activations_and_keeps_dropout_masks(name):
    model, sizes, gradients = execution_modes.build_model(name).train(), [], []
    model.config.update(dict.fromkeys(["dropout", "weight_dropout", "resid_pdrop", "attn_pdrop"], 0.3))

    def record_size(tensor):
        sizes[-1] += tensor.numel()
        return tensor

    for _ in range(2):
        torch.manual_seed(0)
        sizes.append(0)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            model(**execution_modes.build_batch(name)).loss.backward()
        gradients.append(pop_gradients(model))
        model.activation_checkpointing_enable()
    assert sizes[1] < sizes[0]
    assert_close(*gradients)


def build_examples(head, seed=0):
    return tiny.questions(seed) if head == "ForMultipleChoice" else tiny.pairs(seed)


def build_batch(head, rows, side="right", labeled=False):
    inputs = (tiny.pad_options if head == "ForMultipleChoice" else tiny.pad)(rows, side)
    if labeled:
        per_token = {"ForCausalLM": inputs["input_ids"], "ForTokenClassification": inputs["input_ids"] % 2}
        inputs["labels"] = per_token.get(head, torch.arange(len(rows)) % 2)
    return inputs


@torch.no_grad()
def compute_outputs(model, head, rows, side="right"):
    """Each example's output, without its padding."""
    inputs = build_batch(head, rows, side)
    output, token_mask = model(**inputs)[0], inputs["attention_mask"].bool()
    if head == "ForSequenceClassification":
        return list(output)
    return [
        row[keep] for row, keep in zip(output, token_mask.any(-1) if token_mask.ndim == 3 else token_mask, strict=True)
    ]


def pop_gradients(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


@pytest.mark.parametrize("head", tiny.HEADS)
def test_auto_class_round_trip_preserves_outputs(family, head, tmp_path):
    model = tiny.model(family, head)
    model.save_pretrained(tmp_path)
    auto = getattr(transformers, "AutoModel" + head.removeprefix("Model"))
    loaded, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert type(loaded) is type(model)
    assert not any(report.values())
    assert_close(
        compute_outputs(loaded, head, build_examples(head)),
        compute_outputs(model, head, build_examples(head)),
        atol=2e-6,
        rtol=0,
    )
    if head != "Model":
        assert loaded.lm_head.weight is loaded.get_input_embeddings().weight


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("head", tiny.HEADS)
def test_outputs_are_independent_of_batch_and_padding_side(family, head, side):
    model = tiny.model(family, head)
    for seed in range(3):
        rows = build_examples(head, seed)
        unbatched = [compute_outputs(model, head, [row])[0] for row in rows]
        assert_close(compute_outputs(model, head, rows, side), unbatched, **TOLERANCES)


@pytest.mark.parametrize("head", ["Model", "ForCausalLM"])
@pytest.mark.parametrize("prompt", [1, 6])
@torch.no_grad()
def test_cached_equals_uncached(family, head, prompt):
    model = tiny.model(family, head)
    inputs = tiny.pad([[1, 2, 3, 4, 5, 6, 7, 8, 9], [1, 2, 3, 9, 9, 9], [1, 2, 3, 4, 5, 6, 1, 1, 1], [4, 4]], "left")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    cache, pieces, start = None, [], 0
    for end in (prompt, 8, 9):
        output = model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache, use_cache=True)
        cache, start = output.cache, end
        pieces.append(output[0])
    token_mask = mask.bool()
    assert_close(torch.cat(pieces, dim=1)[token_mask], model(**inputs, use_cache=False)[0][token_mask], **TOLERANCES)


@pytest.mark.parametrize("head", ["Model", "ForCausalLM"])
@pytest.mark.parametrize("ragged", [False, True])
@torch.no_grad()
def test_outputs_are_causal(family, head, ragged):
    model = tiny.model(family, head)
    others = [[9, 9]] if ragged else []
    before = model(**tiny.pad([[1, 2, 3, 4, 5, 6], *others]))[0][0]
    after = model(**tiny.pad([[1, 2, 3, 9, 5, 6], *others]))[0][0]
    assert_close(before[:3], after[:3], **TOLERANCES)
    assert (before[3:] - after[3:]).abs().amax(dim=1).min() > 1e-4


@pytest.mark.parametrize("head", TASK_HEADS)
@pytest.mark.parametrize("training", [False, True])
def test_loss_is_linear_in_lm_coef(family, head, training):
    inputs = build_batch(head, build_examples(head), labeled=True)
    outputs = {coef: tiny.model(family, head, lm_coef=coef).train(training)(**inputs) for coef in (0, 0.5, 2)}
    assert outputs[0].lm_loss is None
    assert outputs[2].lm_loss > 1
    for coef, output in outputs.items():
        assert_close(output.loss, outputs[0].loss + coef * outputs[2].lm_loss)


@pytest.mark.parametrize("head", tiny.HEADS)
def test_every_parameter_gets_a_gradient(family, head):
    dropouts = ["resid_pdrop", "attn_pdrop"] if family == "gpt1" else ["dropout", "embedding_dropout", "weight_dropout"]
    model = tiny.model(family, head, **dict.fromkeys(dropouts, 0.2)).train()
    output = model(**build_batch(head, build_examples(head), labeled=head != "Model"))
    (output[0] * torch.randn_like(output[0])).sum().backward()
    for name, gradient in pop_gradients(model).items():
        assert gradient is not None and gradient.isfinite().all() and gradient.any(), name


@pytest.mark.parametrize("head", ["ForCausalLM", *TASK_HEADS])
def test_gradient_accumulation_matches_one_batch(family, head):
    model, rows = tiny.model(family, head).train(), build_examples(head)
    model(**build_batch(head, rows, labeled=True)).loss.backward()
    whole = pop_gradients(model)
    tokens = sum(map(len, rows))
    total = {"ForCausalLM": tokens - len(rows), "ForTokenClassification": tokens}.get(head, len(rows))
    for part in (rows[:2], rows[2:]):
        model(**build_batch(head, part, labeled=True), num_items_in_batch=total).loss.backward()
    assert_close(pop_gradients(model), whole, **TOLERANCES)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}])
def test_generation_is_the_same_with_and_without_the_cache(family, options):
    model, inputs = tiny.model(family, "ForCausalLM"), tiny.pad(tiny.pairs(1), "left")
    outputs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, max_new_tokens=6, use_cache=use_cache, pad_token_id=0, **options))
    assert torch.equal(*outputs)


def test_left_padded_generation_matches_unbatched(family):
    model, rows = tiny.model(family, "ForCausalLM"), tiny.pairs(2)
    batched = model.generate(**tiny.pad(rows, "left"), max_new_tokens=5, pad_token_id=0)
    for row, output in zip(rows, batched, strict=True):
        assert torch.equal(model.generate(**tiny.pad([row]), max_new_tokens=5, pad_token_id=0)[0, -5:], output[-5:])


@pytest.mark.parametrize("head", tiny.HEADS)
@torch.no_grad()
def test_inputs_embeds_match_input_ids(family, head):
    model, inputs = tiny.model(family, head), build_batch(head, build_examples(head))
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    output = model(inputs_embeds=embedded, attention_mask=inputs["attention_mask"], output_hidden_states=True)
    token_mask = inputs["attention_mask"].bool() if output[0].ndim == 3 else ...
    assert_close(output[0][token_mask], model(**inputs)[0][token_mask], **TOLERANCES)
    assert len(output.hidden_states) == 3
