"""LoRA through upstream PEFT, and forward hooks: the kernels must fall back for both."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from ecosystem import CLASSES, STORED, build_case, save_upstream_gpt
from mock_hub import hub  # noqa: F401
from torch import nn
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.models.kernels_linear import MIN_KERNEL_WEIGHT_SIZE
from hf_gpt1_lstm.models.modeling_decoder import SUPPRESSED_TOKEN_BIAS

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXT_MODELS = CLASSES[:-2]
TOLERANCES = {"atol": 2e-4, "rtol": 1e-3}
RECURRENT_WEIGHTS = ["weight_ih_l0", "weight_hh_l0"]
TASK_TYPES = {"ForCausalLM": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}


def build_lora_config(name, **options):
    """With explicit targets."""
    if name.startswith("GPT1"):
        targets = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
    else:
        targets = {"target_modules": [], "target_parameters": RECURRENT_WEIGHTS}
    head = {"modules_to_save": ["score"]} if name.endswith("MultipleChoice") else {"task_type": TASK_TYPES[name[4:]]}
    return peft.LoraConfig(r=2, **targets | head | options)


def compute_logits(model, case):
    batch = case.collate()
    with torch.no_grad():
        actual = model.eval()(**batch).logits
    return actual[batch["attention_mask"].bool()] if actual.ndim == 3 else actual


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_lora_trains_saves_loads_and_merges(name, tmp_path):
    case = build_case(name)
    base = copy.deepcopy(case.model)
    before, case.model = compute_logits(base, case), peft.get_peft_model(case.model, build_lora_config(name))
    trainer = case.build_trainer(tmp_path, max_steps=5, optim="adamw_torch", learning_rate=0.02)
    loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < loss
    assert all(value.any() for key, value in case.model.named_parameters() if "lora_B" in key)
    after = compute_logits(case.model, case)
    with case.model.disable_adapter():
        assert_close(compute_logits(case.model, case), before)

    case.model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(compute_logits(loaded, case), after)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(compute_logits(type(base).from_pretrained(tmp_path / "merged"), case), after, **TOLERANCES)


@pytest.mark.parametrize("name", CLASSES)
def test_default_adapter_trains_and_reloads(name, tmp_path):
    case = build_case(name)
    case.model.save_pretrained(tmp_path / "base")
    model_class = type(case.model)
    case.model = peft.get_peft_model(model_class.from_pretrained(tmp_path / "base"), peft.LoraConfig(r=2))
    trainable = {key: value.clone() for key, value in case.model.named_parameters() if value.requires_grad}
    assert any("score.modules_to_save" in key for key in trainable) == hasattr(case.model, "score")
    if name not in TEXT_MODELS:
        case.model.lm_head.bias.data[5:] = SUPPRESSED_TOKEN_BIAS
    trainer = case.build_trainer(tmp_path / "adapter", max_steps=2, optim="adamw_torch", learning_rate=0.02)
    trainer.train()
    assert not [key for key, value in trainable.items() if torch.equal(value, case.model.get_parameter(key))]
    trainer.save_model()
    batch = case.collate()
    assert_close(model_class.from_pretrained(tmp_path / "adapter")(**batch).logits, case.model.eval()(**batch).logits)


@pytest.mark.parametrize("base", ["upstream", "lm", "checkpoint", "bidirectional"])
def test_unmerged_classifier_reloads_with_its_head_and_task_tokens(base, tmp_path):
    directory, texts, adapter = tmp_path / "base", ["the soup was dull", "a film"], str(tmp_path / "adapter")
    if base == "upstream":
        save_upstream_gpt(directory)
    elif base == "bidirectional":
        ours.create_checkpoint("classification", directory, "lstm", tiny.reviews(), embedding_size=8, hidden_size=8)
    else:
        ours.create_checkpoint("lm" if base == "lm" else "classification", directory, STORED / "lm-lstm")
    model_class = ours.GPT1ForSequenceClassification if base == "upstream" else ours.LSTMForSequenceClassification
    model = model_class.from_pretrained(directory, id2label=dict(enumerate("xyz")))
    tokenizer = ours.load_tokenizer(directory)
    if base in ("upstream", "lm"):
        ours.add_task_tokens(model, tokenizer)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.normal_(std=0.1)
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        logits = model(**inputs).logits
    model.save_pretrained(adapter)

    assert_close(transformers.AutoModelForSequenceClassification.from_pretrained(adapter)(**inputs).logits, logits)
    expected = [pytest.approx(dict(zip("xyz", row, strict=True)), abs=1e-5) for row in logits.softmax(1).tolist()]
    results = transformers.pipeline("text-classification", adapter, top_k=None)(texts)
    assert [{result["label"]: result["score"] for result in row} for row in results] == expected
    assert [record["probabilities"] for record in ours.predict(adapter, texts)] == expected
    if base != "upstream":
        loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=3)
        assert_close(loaded(**inputs).logits, logits)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_prefix_tuning_trains_heads(head, tmp_path):
    case = build_case(f"GPT1{head}")
    config = peft.PrefixTuningConfig(task_type=TASK_TYPES[head], num_virtual_tokens=3)
    case.model = peft.get_peft_model(case.model, config)
    before = case.model.get_prompt_embedding_to_save("default").clone()
    case.build_trainer(tmp_path).train()
    assert not torch.equal(case.model.get_prompt_embedding_to_save("default"), before)
    batched = compute_logits(case.model, case)
    case.rows = case.rows[:1]
    single = compute_logits(case.model, case)
    assert_close(batched[: len(single)], single, **TOLERANCES)


@pytest.mark.parametrize(
    ("task", "head"), [("classification", "ForSequenceClassification"), ("tagging", "ForTokenClassification")]
)
def test_prefix_tuning_saves_every_new_parameter(task, head, tmp_path):
    directory = ours.create_checkpoint(task, tmp_path / "base", STORED / "lm-gpt1", tiny.task_rows(task))
    model_class = getattr(ours, f"GPT1{head}")
    config = peft.PrefixTuningConfig(task_type=TASK_TYPES[head], num_virtual_tokens=3)
    model = peft.get_peft_model(model_class.from_pretrained(directory), config).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        nn.init.normal_(weight, std=0.1)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(model_class.from_pretrained(directory), tmp_path / "adapter")
    inputs = ours.load_tokenizer(directory)("the soup", return_tensors="pt")
    assert_close(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.filterwarnings("ignore:Use 'content=")
@pytest.mark.usefixtures("hub")
def test_hub_adapter_pipeline_requires_adapter_tokenizer():
    ours.push(STORED / "lm-gpt1", "ada/base")
    model, tokenizer = ours.GPT1ForSequenceClassification.from_pretrained("ada/base"), ours.load_tokenizer("ada/base")
    model.add_task_tokens(tokenizer)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    model.push_to_hub("ada/adapter")
    with pytest.raises(ValueError, match="adapter's tokenizer"):
        transformers.pipeline("text-classification", "ada/adapter")("the soup")
    adapter_tokenizer = transformers.AutoTokenizer.from_pretrained("ada/adapter")
    (result,) = transformers.pipeline("text-classification", "ada/adapter", tokenizer=adapter_tokenizer)("the soup")
    expected = model(**tokenizer("the soup", return_tensors="pt")).logits.softmax(dim=1).max().item()
    assert result["score"] == pytest.approx(expected, abs=1e-6)


def test_summarizer_adapter_requires_task_tokens():
    model = build_case("GPT1ForCausalLM/summarization").model
    model.add_adapter(peft.LoraConfig())
    assert model.generate(torch.tensor([[tiny.START, 3, tiny.DELIMITER]]), max_new_tokens=1).shape == (1, 4)
    with pytest.raises(ValueError, match="adapter's tokenizer"):
        model.generate(input_ids=torch.tensor([[3, 4]]), max_new_tokens=1)


def test_saving_adapter_keeps_existing_tokenizer(tmp_path):
    model, tokenizer = ours.load_model(STORED / "lm-gpt1"), ours.load_tokenizer(STORED / "lm-gpt1")
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(tmp_path)
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    assert ours.load_tokenizer(tmp_path).get_vocab() == tokenizer.get_vocab()


def test_adapter_without_head_loads_as_trainable(tmp_path):
    language_model = ours.GPT1ForCausalLM.from_pretrained(STORED / "lm-gpt1")
    peft.get_peft_model(language_model, peft.LoraConfig()).save_pretrained(tmp_path)
    classifier, tokenizer = (
        ours.GPT1ForSequenceClassification.from_pretrained(STORED / "lm-gpt1"),
        ours.load_tokenizer(tmp_path),
    )
    classifier.add_task_tokens(tokenizer)
    model = peft.PeftModel.from_pretrained(classifier, tmp_path, is_trainable=True)
    model.load_adapter(tmp_path, "second", is_trainable=True)
    assert model.modules_to_save is None
    batch = {**tokenizer("the soup", return_tensors="pt"), "labels": torch.tensor([0])}
    with pytest.raises(ValueError, match="newly initialized and frozen"):
        model.train()(**batch, num_items_in_batch=torch.tensor(1))
    model.add_adapter("new", peft.LoraConfig())
    assert model.modules_to_save == {"score"}


def test_prefix_tuning_trains_and_generates(tmp_path):
    case = build_case("GPT1ForCausalLM")
    case.model = peft.get_peft_model(case.model, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    trainer = case.build_trainer(tmp_path, max_steps=3)
    loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < loss
    ids = case.model.eval().generate(input_ids=torch.tensor([[3, 4]]), max_new_tokens=5, do_sample=False)
    assert ids[0, 2:].tolist() == case.model(input_ids=ids).logits[0, 1:-1].argmax(dim=-1).tolist()


@pytest.mark.parametrize("name", ["GPT1ForCausalLM", "LSTMForCausalLM"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_prepacked_weights_follow_merge_and_unmerge(name, safe_merge):
    """PEFT merges through `.data`, which leaves no trace for a kernel that keeps a copy of a large weight."""
    sizes = {"n_embd": 272, "n_layer": 1, "initializer_range": 0.05}
    sizes = sizes if name.startswith("GPT1") else {"embedding_size": 256, "hidden_size": 272, "initializer_range": 0.1}
    case = build_case(name, vocab_size=300, tie_word_embeddings=False, **sizes)
    for key, value in case.model.named_parameters():
        if "layers" in key:
            value.data.mul_(0.1)
    assert case.model.lm_head.weight.numel() > MIN_KERNEL_WEIGHT_SIZE

    def compute_outputs(model):
        # Several times, and on each inference path, so that any copy is made.
        actual = [compute_logits(model, case) for _ in range(4)][-1]
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        with torch.inference_mode():
            return actual, model.generate(input_ids=torch.tensor([[3, 4, 5]]), **options).logits

    before, config = compute_outputs(case.model), build_lora_config(name, init_lora_weights=False)
    config.target_modules = {*config.target_modules, "lm_head"}
    model = peft.get_peft_model(case.model, config)
    adapted = compute_outputs(model)
    assert not torch.allclose(adapted[0], before[0], atol=0.01)
    model.merge_adapter(safe_merge=safe_merge)
    assert_close(compute_outputs(model), adapted, **TOLERANCES)
    model.unmerge_adapter()
    assert_close(compute_outputs(model), adapted, **TOLERANCES)
    with model.disable_adapter():
        assert_close(compute_outputs(model), before, **TOLERANCES)
    assert_close(compute_outputs(model.merge_and_unload(safe_merge=safe_merge)), adapted, **TOLERANCES)


@pytest.mark.parametrize("name", [*TEXT_MODELS, "LSTMForCausalLM/summarization"])
def test_training_loss_uses_adapters_on_every_weight(name):
    """Under weight dropout too: the mask falls on the adapted weight, as it does on the merged one."""
    case = build_case(name, tie_word_embeddings=True, **{"weight_dropout": 0.5} if name.startswith("LSTM") else {})
    case.model.lm_head.weight = nn.Parameter(case.model.lm_head.weight.detach().clone())
    case.model.config.tie_word_embeddings = False
    config = build_lora_config(name.partition("/")[0], init_lora_weights=False)
    config.target_modules = {*config.target_modules, "lm_head", "projection", "tokens_embed", "embedding"}
    model = peft.get_peft_model(case.model, config).train()
    torch.manual_seed(1)
    loss = model(**case.collate()).loss
    loss.backward()
    assert all(value.grad.any() for key, value in model.named_parameters() if "lora_" in key)
    merged = model.merge_and_unload().train()
    torch.manual_seed(1)
    assert_close(loss, merged(**case.collate()).loss, **TOLERANCES)


@pytest.mark.parametrize("name", ["GPT1ForSequenceClassification", "LSTMForSequenceClassification"])
def test_control_tokens_train_with_adapter(name, tmp_path):
    case = build_case(name)
    before = case.model.get_input_embeddings().weight.detach().clone()
    case.model = peft.get_peft_model(case.model, build_lora_config(name, trainable_token_indices=[20, 21, 22]))
    case.build_trainer(tmp_path).train()
    loss = case.model.eval()(**case.collate()).loss
    merged = case.model.merge_and_unload()
    assert (merged.get_input_embeddings().weight != before).any(dim=1).nonzero().flatten().tolist() == [20, 21, 22]
    assert_close(merged(**case.collate()).loss, loss, **TOLERANCES)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("training", [False, True])
def test_forward_hook_on_any_layer_changes_loss(name, training):
    def distort(module, inputs, output):
        return (output[0].flip(-1) * 4, *output[1:]) if isinstance(output, tuple) else output.flip(-1) * 4

    case = build_case(name, **{"weight_dropout": 0.3} if name.startswith("LSTM") else {})
    model, batch = case.model.train(training), case.collate()

    def compute_loss():
        torch.manual_seed(0)
        return model(**batch).loss.item()

    unhooked_loss = compute_loss()
    for key, module in model.named_modules():
        if list(module.parameters(recurse=False)) and "backbone" not in key:
            with module.register_forward_hook(distort):
                assert compute_loss() != pytest.approx(unhooked_loss, rel=1e-6), key


def test_hooked_lm_head_excludes_suppressed_tokens_from_smoothing():
    case = build_case("AttentionSeq2SeqForConditionalGeneration", label_smoothing=0.1)
    case.model.lm_head.bias.data[20:] = SUPPRESSED_TOKEN_BIAS
    batch = case.collate()
    unsuppressed_logits = case.model(**batch).logits[..., :20]
    expected = F.cross_entropy(unsuppressed_logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=0.1)
    case.model.lm_head.register_forward_hook(lambda *arguments: None)
    assert_close(case.model.train()(**batch).loss, expected)
