import pytest
import torch

from hf_gpt1_lstm.training.optimization import Muon


@pytest.mark.parametrize("shape", [(24, 8), (8, 24), (256, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_upstream_muon(shape, dtype):
    torch.manual_seed(0)
    initial_weight = torch.randn(shape)
    actual, expected = torch.nn.Parameter(initial_weight.clone()), torch.nn.Parameter(initial_weight.clone())
    optimizers = [
        Muon([{"params": [actual], "weight_decay": 0.1}], 0.01, dtype),
        torch.optim.Muon([expected], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.05 * (expected - initial_weight).norm()
