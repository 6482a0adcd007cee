"""Each kernel against its reference implementation."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_gpt1_lstm.models import kernels_linear, kernels_loss, kernels_ops
from hf_gpt1_lstm.models.losses import compute_linear_cross_entropy


@pytest.fixture(params=["reference", "onednn"])
def backend(request, monkeypatch):
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this build has no oneDNN")
    monkeypatch.setattr(kernels_linear, "_is_onednn_faster_than_blas", lambda: request.param == "onednn")
    monkeypatch.setattr(kernels_linear, "MIN_KERNEL_WEIGHT_SIZE", 0)
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(20,), (1, 20), (3, 5, 20), (0, 20)])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_linear(backend, shape, layout):
    weight = {
        "contiguous": torch.randn(12, 20),
        "transposed": torch.randn(20, 12).T,
        "sliced": torch.randn(24, 40)[::2, ::2],
    }[layout]
    tensors = [tensor.requires_grad_() for tensor in (torch.randn(shape), weight, torch.randn(12))]
    outputs = [function(*tensors) for function in (kernels_linear.linear, F.linear)]
    assert_close(*outputs)
    grad_output = torch.randn_like(outputs[0])
    assert_close(*(torch.autograd.grad(output, tensors, grad_output) for output in outputs))


@pytest.mark.parametrize(
    ("name", "avx512", "expected"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False), ("Intel Core", False, False)],
)
def test_fp32_uses_onednn_only_on_amd_with_avx512(monkeypatch, name, avx512, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx2": True, "avx512_f": avx512})
    assert kernels_linear._is_onednn_faster_than_blas.__wrapped__() == expected


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("scale", [1, 100])  # at 100, the targets' probabilities underflow
@pytest.mark.parametrize("tile", [(4, 30), (4, 7), (11, 29)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_fused_loss_matches_cross_entropy(backend, monkeypatch, bias, scale, tile, smoothing):
    monkeypatch.setattr(kernels_loss, "_get_tile_shape", lambda *_: tile)
    head, states = torch.nn.Linear(8, 30, bias=bias), (scale * torch.randn(11, 8)).requires_grad_()
    targets, weights = torch.randint(30, (11,)), torch.rand(11)
    losses = [
        compute_linear_cross_entropy(head, states, targets, weights, smoothing=smoothing),
        (F.cross_entropy(head(states), targets, reduction="none", label_smoothing=smoothing) * weights).sum(),
    ]
    assert_close(*losses)
    gradients = (torch.autograd.grad(3 * loss, [states, *head.parameters()]) for loss in losses)
    assert_close(*gradients, atol=1e-4 * scale, rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 10])
def test_fused_loss_has_pytorch_accuracy_in_bf16(monkeypatch, scale):
    monkeypatch.setattr(kernels_loss, "_get_tile_shape", lambda *_: (50, 64))
    torch.manual_seed(0)
    head, states = torch.nn.Linear(32, 300), (scale * torch.randn(200, 32)).requires_grad_()
    targets = head(states).softmax(dim=1).multinomial(1)[:, 0]

    def compute_gradients(loss, use_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            value = loss()
        return torch.autograd.grad(value, [states, *head.parameters()])

    def compute_reference_loss():
        return F.cross_entropy(head(states), targets, reduction="sum")

    fused = compute_gradients(lambda: compute_linear_cross_entropy(head, states, targets, torch.ones(200)), True)
    for actual, reference, exact in zip(
        fused,
        compute_gradients(compute_reference_loss, True),
        compute_gradients(compute_reference_loss, False),
        strict=True,
    ):
        assert (actual - exact).norm() <= 2 * (reference - exact).norm()


def test_fused_loss_handles_fully_suppressed_tile(monkeypatch):
    monkeypatch.setattr(kernels_loss, "_get_tile_shape", lambda *_: (4, 10))
    head, states, targets = torch.nn.Linear(8, 30), torch.randn(3, 8), torch.tensor([0, 9, 19])
    head.bias.data[20:] = -torch.inf
    losses = [
        compute_linear_cross_entropy(head, states, targets, torch.ones(3)),
        F.cross_entropy(head(states), targets, reduction="sum"),
    ]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, head.parameters()) for loss in losses))


def test_fused_loss_does_not_bypass_a_hook():
    head = torch.nn.Linear(8, 30)
    head.register_forward_hook(lambda _, args, output: output * 0)
    loss = compute_linear_cross_entropy(head, torch.randn(2, 8), torch.tensor([1, 2]), torch.ones(2))
    assert_close(loss, 2 * torch.tensor(30.0).log())


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_is_independent_and_preserves_the_mean(p):
    torch.manual_seed(0)
    output = kernels_ops.dropout(torch.ones(100_001, 4), p, training=True)
    dropped = (output == 0).float()
    assert_close(dropped.mean(dim=0), torch.full((4,), p), atol=0.006, rtol=0)
    assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)
    assert output.max() == pytest.approx(1 / (1 - p))


@pytest.mark.parametrize("masked", [False, True])
def test_explicit_attention_matches_sdpa(masked):
    query, key, value = torch.randn(3, 2, 2, 5, 4).unbind()
    mask = (torch.rand(5, 5) > 0.5) | torch.eye(5, dtype=torch.bool) if masked else None
    assert_close(
        kernels_ops.compute_attention(query, key, value, mask, 1e-9),
        kernels_ops.compute_attention(query, key, value, mask, 0.0),
    )


def test_gelu_is_the_papers_formula_to_within_rounding():
    x = torch.linspace(-8, 8, 4001).bfloat16().float()
    formula = 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))
    assert_close(kernels_ops.GELU()(x), formula, atol=1e-6, rtol=1e-6)
    assert_close(kernels_ops.GELU()(x.bfloat16()).float(), formula, atol=5e-4, rtol=2**-8)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_of_one_query_in_bf16(masked):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, 3, length, 8).bfloat16() for length in (1, 5, 5))
    mask = torch.tensor([False, True, True, False, True]).expand(2, 1, 1, 5) if masked else None
    expected = kernels_ops.compute_attention_weights(query.float(), key.float(), mask) @ value.float()
    assert_close(kernels_ops.compute_attention(query, key, value, mask, 0.0), expected.bfloat16())


def test_tanh():
    x = torch.tensor([-torch.inf, *torch.linspace(-20, 20, 801), torch.inf])
    assert_close(kernels_ops.tanh_(x.clone()), x.tanh(), atol=3e-7, rtol=0)


@pytest.mark.parametrize("length", [4, 5, 8, 9, 11])
def test_attention_in_blocks_is_causal_attention(monkeypatch, length):
    monkeypatch.setattr(kernels_ops, "QUERY_BLOCK_SIZE", 4)
    monkeypatch.setattr(kernels_ops, "dropout", lambda inputs, *_, **__: inputs)
    tensors = [torch.randn(2, 3, length, 8, generator=torch.manual_seed(n), requires_grad=True) for n in range(3)]
    outputs = (
        kernels_ops.compute_attention(*tensors, None, 0.1),
        F.scaled_dot_product_attention(*tensors, is_causal=True),
    )
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), tensors) for output in outputs))


def test_round_up_row_count_bounds_overhead_and_shape_count():
    assert all(rows <= kernels_linear.round_up_row_count(rows) <= rows * 17 / 16 for rows in range(5000))
    assert len({kernels_linear.round_up_row_count(rows) for rows in range(257, 513)}) == 16
