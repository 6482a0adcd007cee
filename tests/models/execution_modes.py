"""Every model class and every execution mode, with checks against eager fp32 on the CPU."""

import copy
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.testing import assert_close

from hf_gpt1_lstm.models import (
    batch_layout,
    kernels_linear,
    modeling_captioner,
    modeling_gpt1,
    modeling_lstm,
    modeling_seq2seq,
    recurrent_layers,
)

HEADS = ["Model", "ForCausalLM", "ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification"]
TEXT_MODELS = [family + head for family in ("GPT1", "LSTM") for head in HEADS]
LANGUAGE_MODELS = ["GPT1ForCausalLM", "LSTMForCausalLM"]
ENCODER_DECODERS = ["AttentionSeq2SeqForConditionalGeneration", "ImageCaptionerForConditionalGeneration"]
MODELS = TEXT_MODELS + ENCODER_DECODERS

GENERAL_MODES = [
    "eager",
    "compiled",
    "fp16",
    "bf16",
    "attentions",
    "hidden_states",
    "hooks",
    "checkpointing",
    "replica",
]
GENERAL_MODES += ["fused_loss", "padded_layout"]
CPU_KERNEL_MODES = ["onednn", "no_onednn", "no_private_operators"]
AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

# Rows that share prefixes, with no padding, right padding, left padding and a hole.
INPUT_IDS = torch.tensor([[3, 4, 5, 6, 7], [3, 4, 8, 9, 9], [9, 9, 3, 5, 6], [3, 9, 5, 9, 4]])
ATTENTION_MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 1, 1]])
DECODER_LABELS = torch.tensor([[4, 5, 6, 2], [7, 2, -100, -100], [8, 3, 2, -100], [5, 5, 9, 2]])


def build_model(name):
    """No dropout, large weights so that a token's context matters, and one layer so that compilation is fast."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 13, "embedding_size": 8, "hidden_size": 12, "dropout": 0}
    if name.startswith("GPT1"):
        dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop", "classifier_dropout"], 0)
        config = modeling_gpt1.GPT1Config(vocab_size=13, n_embd=16, n_layer=1, n_head=2, n_positions=16, **dropouts)
        model = getattr(modeling_gpt1, name)(config)
    elif name.startswith("LSTM"):
        model = getattr(modeling_lstm, name)(modeling_lstm.LSTMConfig(**sizes, weight_dropout=0, classifier_dropout=0))
    elif name.startswith("Attention"):
        model = getattr(modeling_seq2seq, name)(modeling_seq2seq.AttentionSeq2SeqConfig(**sizes, label_smoothing=0.1))
    else:
        vision_config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
        config = modeling_captioner.ImageCaptionerConfig(
            **sizes, vision_config=vision_config, feature_dropout=0, freeze_backbone=True
        )
        model = getattr(modeling_captioner, name)(config)
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            if parameter.ndim == 2 and "backbone" not in parameter_name:
                parameter.normal_(std=0.4)
        if name in ENCODER_DECODERS:
            model.lm_head.bias[10:] = -100  # suppressed tokens
    return model.eval()


def build_batch(name):
    batch = {"input_ids": INPUT_IDS, "attention_mask": ATTENTION_MASK}
    if name.startswith("Image"):  # a 7 × 7 feature map, as ResNet-50 gives
        batch = {"pixel_values": torch.randn(4, 3, 28, 28, generator=torch.Generator().manual_seed(0))}
    if name.endswith("MultipleChoice"):
        return {key: value.unflatten(0, (2, 2)) for key, value in batch.items()} | {"labels": torch.tensor([0, 1])}
    labels = {
        "CausalLM": INPUT_IDS,
        "SequenceClassification": torch.tensor([0, 1, 1, 0]),
        "TokenClassification": INPUT_IDS % 2,
        "ConditionalGeneration": DECODER_LABELS,
    }
    return batch if name.endswith("Model") else batch | {"labels": labels[name.partition("For")[2]]}


def replicate_module(module):
    """As `nn.DataParallel` does: the weights become plain attributes, so `parameters()` is empty."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: replicate_module(child) for name, child in module.named_children()})
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


def call_on_device(forward, device, /, **inputs):
    return forward(**{name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()})


@contextmanager
def use_mode(model, mode, device):
    """Yield a copy of `model` on `device`, and a function that calls it in `mode`."""
    forward = model = copy.deepcopy(model).to(device)
    autocast = torch.autocast(device, AUTOCAST_DTYPES.get(mode, torch.bfloat16), enabled=mode in AUTOCAST_DTYPES)
    with pytest.MonkeyPatch.context() as monkeypatch, autocast:
        if mode in CPU_KERNEL_MODES:
            monkeypatch.setattr(kernels_linear, "MIN_KERNEL_WEIGHT_SIZE", 0)
            monkeypatch.setattr(kernels_linear, "_is_onednn_faster_than_blas", lambda: True)
            monkeypatch.setattr(kernels_linear, "_is_onednn_supported", kernels_linear._is_onednn_supported.__wrapped__)
        match mode:
            case "compiled":
                torch.compiler.reset()
                forward = torch.compile(model, backend="eager")
            case "attentions" | "hidden_states":
                forward = partial(model, **{f"output_{mode}": True})
            case "hooks":
                for module in model.modules():
                    module.register_forward_hook(lambda *_: None)
            case "checkpointing":
                model.activation_checkpointing_enable()
            case "replica":
                forward = replicate_module(model)
            case "fused_loss":
                forward = partial(model, return_logits=False)
            case "padded_layout":
                monkeypatch.setattr(batch_layout, "build_prefix_tree", lambda *_: None)
            case "no_onednn":
                monkeypatch.setattr(kernels_linear, "_is_onednn_supported", lambda _: False)
                monkeypatch.setattr(recurrent_layers, "MAX_LSTM_CELL_BATCH_SIZE", 0)
            case "no_private_operators":
                monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
                monkeypatch.delattr(torch, "_int_mm")
                monkeypatch.delattr(torch, "lstm_cell")
        yield model, partial(call_on_device, forward, device)


def assert_matches(actual, expected, mode):
    actual = actual.detach().cpu().float()
    if mode in AUTOCAST_DTYPES:
        assert (actual - expected).norm() <= (0.1 if mode == "bf16" else 0.02) * expected.norm()
    else:
        assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def run_training_step(name, mode, device):
    """The loss, the gradients, and the outputs at tokens."""
    with use_mode(build_model(name).train(), mode, device) as (model, forward):
        output = forward(**build_batch(name))
        outputs = output.get("logits", output.get("last_hidden_state"))
        if outputs is not None and outputs.ndim == 3:
            outputs = outputs.cpu()[..., :10] if name in ENCODER_DECODERS else outputs.cpu()[ATTENTION_MASK.bool()]
        loss = outputs.float().sin().sum() if name.endswith("Model") else output.loss
        with torch.autocast(device, enabled=False):
            loss.backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    return [loss, gradients] if outputs is None else [loss, gradients, outputs]


def check_training_step(name, mode, device):
    actual, expected = run_training_step(name, mode, device), run_training_step(name, "eager", "cpu")
    assert len(actual) == len(expected) or mode == "fused_loss"
    for actual_tensor, expected_tensor in zip(actual, expected, strict=False):
        assert_matches(actual_tensor, expected_tensor.detach(), mode)


@torch.no_grad()
def check_cached_decoding(name, mode, device):
    """A prompt and then single tokens give the logits of one uncached call."""
    model, batch, cache, logits = build_model(name), build_batch(name), None, []
    del batch["labels"]
    is_encoder_decoder = name in ENCODER_DECODERS
    expected = model(**batch, **{"decoder_input_ids": INPUT_IDS} if is_encoder_decoder else {}, use_cache=False).logits
    with use_mode(model, mode, device) as (model, forward), kernels_linear.use_prepacked_weights(model):
        for start, end in [(0, 4), (4, 5)]:
            inputs = {"input_ids": INPUT_IDS[:, start:end], "attention_mask": ATTENTION_MASK[:, :end]}
            if is_encoder_decoder:
                inputs = batch | {"decoder_input_ids": inputs["input_ids"]}
            output = forward(**inputs, past_key_values=cache, use_cache=True)
            cache, logits = output.cache, [*logits, output.logits.cpu()]
    mask = ATTENTION_MASK.bool()
    assert_matches(torch.cat(logits, dim=1)[mask][:, :10], expected[mask][:, :10], mode)


@torch.no_grad()
def check_packed_sequences(name, mode, device):
    """A packed row gives the logits and the loss of its sequences as a padded batch."""
    model, rows = build_model(name), [[3, 4, 5], [6], [3, 4]]
    mask = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0]])
    input_ids = torch.zeros_like(mask).masked_scatter(mask.bool(), torch.tensor([i for row in rows for i in row]))
    expected = model(input_ids, mask, labels=input_ids)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in rows])
    with use_mode(model, mode, device) as (_, forward):
        actual = forward(**batch | {"labels": batch["input_ids"]}, use_cache=True)
    assert_matches(actual.loss, expected.loss, mode)
    if mode != "fused_loss":
        assert_matches(actual.logits[0], expected.logits[mask.bool()], mode)
