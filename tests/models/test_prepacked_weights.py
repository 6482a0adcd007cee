import pytest
import tiny
import torch
from torch.testing import assert_close

from hf_gpt1_lstm.models import kernels_linear

DTYPES = [torch.float32, torch.bfloat16]
IDS = torch.tensor([[1, 5, 2, 9], [3, 3, 0, 4]])


@pytest.fixture(params=DTYPES)
def dtype(request, monkeypatch):
    if not kernels_linear.has_onednn(request.param):
        pytest.skip("this processor has no oneDNN kernel for this dtype")
    monkeypatch.setattr(kernels_linear, "MIN_KERNEL_WEIGHT_SIZE", 0)
    return request.param


@torch.no_grad()
def compute_logit_pair(model):
    with kernels_linear.use_prepacked_weights(model):
        assert kernels_linear.PREPACKED_WEIGHTS.get()
        prepacked = model(IDS).logits
    assert not kernels_linear.PREPACKED_WEIGHTS.get()
    return prepacked, model(IDS).logits


def assert_same(prepacked, reference):
    assert_close(prepacked, reference, atol=1e-4 if reference.dtype == torch.float32 else 0.1, rtol=0.01)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_prepacked_weights_give_the_reference_logits(dtype, family):
    assert_same(*compute_logit_pair(tiny.model(family, "ForCausalLM").to(dtype)))


EDITS = {
    "one weight": lambda weight: weight.data[3, 5].add_(4),
    "one row": lambda weight: weight.data[2].zero_(),
    "two rows swapped": lambda weight: weight.data.copy_(weight.data[[1, 0, *range(2, len(weight))]]),
    "two columns swapped": lambda weight: weight.data.copy_(weight.data[:, [1, 0, *range(2, weight.shape[1])]]),
    "negated": lambda weight: weight.data.neg_(),
    "doubled": lambda weight: weight.data.mul_(2),
    "replaced": lambda weight: setattr(weight, "data", torch.randn_like(weight)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["lm_head", "transformer.h.1.mlp.c_proj"])
def test_prepacked_weights_track_edits_through_data(dtype, edit, name):
    model = tiny.model("gpt1", "ForCausalLM").to(dtype)
    before, _ = compute_logit_pair(model)
    EDITS[edit](model.get_submodule(name).weight)
    prepacked, _ = compute_logit_pair(model)
    assert not torch.equal(prepacked, before)
    kernels_linear._prepack_cache.clear()
    assert torch.equal(prepacked, compute_logit_pair(model)[0])


def test_generate_prepacks_weights_once(dtype, monkeypatch):
    model, weights = tiny.model("gpt1", "ForCausalLM").to(dtype), []
    product = kernels_linear.run_onednn_linear
    monkeypatch.setattr(kernels_linear, "run_onednn_linear", lambda x, w, b: (weights.append(w), product(x, w, b))[1])
    for _ in range(2):
        model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=2, pad_token_id=0)
    prepacked_weights = [weight for weight in weights if weight.is_mkldnn]  # the others are for fingerprints
    assert len(prepacked_weights) == 4 * len(set(map(id, prepacked_weights))) == 4 * (2 * 4 + 1)


def test_prepacking_preserves_gradient_flow(dtype):
    model = tiny.model("gpt1", "ForCausalLM").to(dtype)
    with kernels_linear.use_prepacked_weights(model):
        model(IDS).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_resized_vocabulary_projection_keeps_its_kernel():
    model = tiny.model("lstm", "ForCausalLM")
    model.resize_token_embeddings(tiny.VOCAB + 1, mean_resizing=False)
    assert type(model.lm_head) is kernels_linear.Linear
