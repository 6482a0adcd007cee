"""The losses, against sums that are computed one token at a time."""

import pytest
import tiny
import torch
from torch.testing import assert_close

from hf_gpt1_lstm import AttentionSeq2SeqConfig, AttentionSeq2SeqForConditionalGeneration
from hf_gpt1_lstm.models.losses import Candidates


@pytest.mark.parametrize("training", [False, True])
def test_decoder_predicts_each_label_from_those_before_it(training):
    torch.manual_seed(0)
    sizes = {"vocab_size": tiny.VOCAB, "embedding_size": 8, "hidden_size": 12, "attention_size": 6}
    model = AttentionSeq2SeqForConditionalGeneration(AttentionSeq2SeqConfig(**sizes, dropout=0)).train(training)
    source, target = torch.tensor([[4, 9, 6, 2]]), [5, 11, 8, 2]
    losses = []
    for step, token in enumerate(target):
        prefix = torch.tensor([[model.config.decoder_start_token_id, *target[:step]]])
        losses.append(-model(source, decoder_input_ids=prefix).logits[0, -1].log_softmax(0)[token])
    assert_close(model(source, labels=torch.tensor([[*target, -100]])).loss, torch.stack(losses).mean())


@pytest.mark.parametrize("padding", [0, 2], ids=["dense", "padded"])
@pytest.mark.parametrize("coef", [0.2, 1.5])
def test_summarization_loss_weights_source_by_lm_coef(coef, padding):
    model = tiny.model("gpt1", "ForCausalLM", task_format="summarization", lm_coef=coef)
    row = [tiny.START, 3, 9, 4, tiny.DELIMITER, 5, 6, tiny.EXTRACT]
    logprobs = model(torch.tensor([row])).logits[0].log_softmax(1)
    losses = torch.stack([-logprobs[index, token] for index, token in enumerate(row[1:])])
    inputs = tiny.pad([row], length=len(row) + padding)
    assert_close(model(**inputs, labels=inputs["input_ids"]).loss, losses[4:].mean() + coef * losses[:4].mean())


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("return_logits", [False, True])
@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_fused_and_unfused_losses_sample_the_softmax(family, return_logits, has_hook):
    model, ids = tiny.model(family, "ForCausalLM").train(), torch.tensor([[1, 5, 9, 5]])
    candidates = Candidates(torch.tensor([2, 5, 9, 11]), torch.tensor([0.5, 1.0, 1.0, 0.25]).log())
    logits = model(ids).logits[0, :-1, candidates.ids] - candidates.log_inclusion_probabilities
    expected = -logits.log_softmax(dim=1)[[0, 1, 2], [1, 2, 1]].mean()
    if has_hook:
        model.lm_head.register_forward_hook(lambda *_: None)
    assert_close(model(ids, labels=ids, candidates=candidates, return_logits=return_logits).loss, expected)
