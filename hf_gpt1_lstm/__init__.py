"""GPT-1 and recurrent language models as Hugging Face models. Importing registers their classes and pipelines."""

import sys
from pathlib import Path


def _is_command_process() -> bool:
    """Whether Python was started as `gpt1-lstm` or `python -m hf_gpt1_lstm`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is importing the package of the module to run, which `orig_argv` names
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__
    return program in sys.orig_argv and Path(program).name in ("gpt1-lstm", "gpt1-lstm.exe")


# The command imports `api` after it has parsed its arguments, so that --help does not load PyTorch.
if not _is_command_process():
    from hf_gpt1_lstm.api import (
        create_checkpoint,
        evaluate,
        export,
        generate,
        inspect_model,
        iter_scores,
        load_model,
        predict,
        push,
        rank,
        rescore_nbest,
        score,
        train,
    )
    from hf_gpt1_lstm.errors import InputError, TrainingError
    from hf_gpt1_lstm.inference.inspection import Inspection
    from hf_gpt1_lstm.inference.scores import Score, Span
    from hf_gpt1_lstm.loading.embeddings import add_pad_token, add_task_tokens
    from hf_gpt1_lstm.loading.pretrained import load_tokenizer
    from hf_gpt1_lstm.models.cache_utils import RecurrentCache
    from hf_gpt1_lstm.models.configuration_captioner import ImageCaptionerConfig
    from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
    from hf_gpt1_lstm.models.configuration_lstm import LSTMConfig
    from hf_gpt1_lstm.models.configuration_seq2seq import AttentionSeq2SeqConfig
    from hf_gpt1_lstm.models.modeling_captioner import ImageCaptionerForConditionalGeneration
    from hf_gpt1_lstm.models.modeling_gpt1 import (
        GPT1ForCausalLM,
        GPT1ForConditionalGeneration,
        GPT1ForMultipleChoice,
        GPT1ForSequenceClassification,
        GPT1ForTokenClassification,
        GPT1Model,
    )
    from hf_gpt1_lstm.models.modeling_lstm import (
        LSTMForCausalLM,
        LSTMForMultipleChoice,
        LSTMForSequenceClassification,
        LSTMForTokenClassification,
        LSTMModel,
    )
    from hf_gpt1_lstm.models.modeling_seq2seq import AttentionSeq2SeqForConditionalGeneration
    from hf_gpt1_lstm.tokenization.templates import prepare_for_generation

__version__ = "0.3.0"

# Type checkers and IDEs read `+=` with a literal list.
__all__ = ["evaluate", "export", "generate", "iter_scores", "predict", "push", "rank", "score", "train"]
__all__ += ["add_pad_token", "add_task_tokens", "load_model", "load_tokenizer", "prepare_for_generation"]
__all__ += ["Inspection", "create_checkpoint", "inspect_model", "rescore_nbest"]
__all__ += ["InputError", "RecurrentCache", "Score", "Span", "TrainingError"]
__all__ += ["AttentionSeq2SeqConfig", "GPT1Config", "ImageCaptionerConfig", "LSTMConfig"]
__all__ += ["GPT1ForCausalLM", "GPT1ForConditionalGeneration", "GPT1Model", "LSTMForCausalLM", "LSTMModel"]
__all__ += ["GPT1ForMultipleChoice", "GPT1ForSequenceClassification", "GPT1ForTokenClassification"]
__all__ += ["LSTMForMultipleChoice", "LSTMForSequenceClassification", "LSTMForTokenClassification"]
__all__ += ["AttentionSeq2SeqForConditionalGeneration", "ImageCaptionerForConditionalGeneration"]
