"""The base configs, of the text models and of the attention decoder, and their field validators."""

from difflib import get_close_matches
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

FORMAT_VERSION = 1
SPECIAL_TASK_FORMATS = ("similarity", "summarization")  # the values of `task_format` that change the computation


def resolve_config_flag(config: PreTrainedConfig, name: str, value: bool | None) -> bool:
    return bool(getattr(config, name) if value is None else value)


def require_choice(config: PreTrainedConfig, field: str, choices: tuple[str | None, ...]) -> None:
    if (value := getattr(config, field)) not in choices:
        raise ValueError(f"{field} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")


def require_positive(config: PreTrainedConfig, *fields: str) -> None:
    for field in fields:
        if not (value := getattr(config, field)) > 0:
            raise ValueError(f"{field} is {value}, but must be above 0.")


def require_non_negative(config: PreTrainedConfig, *fields: str) -> None:
    for field in fields:
        if not (value := getattr(config, field)) >= 0:
            raise ValueError(f"{field} is {value}, but must be at least 0.")


def require_dropout(config: PreTrainedConfig, *fields: str) -> None:
    for field in fields:
        if not 0 <= (value := getattr(config, field)) < 1:
            raise ValueError(f"{field} is {value}, but must be at least 0 and below 1.")


@strict
class BaseConfig(PreTrainedConfig):
    """
    Args:
        task_format: the task's name. With "similarity" a classifier also reads each pair in the other order, and
            with "summarization" a language model weights the loss on its source by λ.
        data_format: the columns and limits that `train` used, for `evaluate` and `predict` to use again.
    """

    # The names of PyTorch's recurrent layers and embeddings.
    attribute_map = {"num_layers": "num_hidden_layers", "num_embeddings": "vocab_size"}
    attribute_map |= dict.fromkeys(("input_size", "embedding_dim"), "embedding_size")

    task_format: str | None = None
    data_format: dict | None = None
    format_version: int = FORMAT_VERSION
    tie_word_embeddings: bool = True
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("pushed_digests", None)  # written by `push`; it describes a repository, not the model
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # A release without an alias stored it as an unused field, beside the value that the weights have.
        fields = {name: value for name, value in config_dict.items() if cls.attribute_map.get(name) not in config_dict}
        return super().from_dict(fields, **kwargs)

    def validate_format(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"format_version is {self.format_version}, but must be at most {FORMAT_VERSION}. Upgrade hf-gpt1-lstm."
            )


@strict
class HeadsConfig(BaseConfig):
    """
    Args:
        lm_coef: λ in `L_task + λ·L_lm`. At 0 the vocabulary projection is not computed.
        label_smoothing: the fraction of each target's probability that a task head's loss spreads over all
            classes, or over both outcomes of a sigmoid, in training mode.
        similarity_pooling: how the two orders are combined, "sum" or "concat".
        read_twice: a tagger reads each row twice, so that a tag can depend on the words after it.
        control_token_ids: `start`, `delimiter` and `extract`, once `add_task_tokens` has added them.
        delimiter_token_id: the second of those.
        sep_token_id: the token with which a language model's tokenizer separates a pair, without control tokens.
        score_mean, score_std: the scale of graded labels. The head predicts standardized scores, so
            that one recipe suits scores out of 1, 5 or 100; the logits are in the labels' units.
        pool_layers: a GPT-1 classifier reads the mean and the maximum of every layer, not the state at `extract`.
        ngram_weight: above 0, `train` ends by adding a linear model on n-grams to a classifier. This is its
            weight, unless validation rows can fit one.
        linear_ngram_count: the size of that model's n-gram table, once it is fitted.
        ngram_overlap: that model reads the n-grams that a pair's texts share, not a text's TF-IDF weights.
        logit_temperature, logit_bias: the calibration. A task head returns, and is trained on,
            `logits / logit_temperature + logit_bias`. The bias has a value for each class of a sequence classifier.
    """

    keys_to_ignore_at_inference = ["cache", "task_loss", "lm_loss"]
    is_recurrent = False

    pool_layers: bool = False
    lm_coef: float | int = 0.5
    label_smoothing: float | int = 0.0
    similarity_pooling: str = "sum"
    read_twice: bool = True
    control_token_ids: list[int] | None = None
    delimiter_token_id: int | None = None
    sep_token_id: int | None = None
    score_mean: float | int = 0.0
    score_std: float | int = 1.0
    ngram_weight: float | int = 0.0
    linear_ngram_count: int = 0
    ngram_overlap: bool = False
    logit_temperature: float | int = 1.0
    logit_bias: list | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def validate_heads(self) -> None:
        matches = get_close_matches((self.task_format or "").lower(), SPECIAL_TASK_FORMATS, cutoff=0.75)
        if matches and self.task_format not in matches:
            raise ValueError(f"task_format is {self.task_format!r}. Did you mean {matches[0]!r}?")
        if self.pool_layers and self.is_recurrent:
            raise ValueError("pool_layers is True, but must be False for a recurrent model.")
        require_choice(self, "similarity_pooling", ("sum", "concat"))
        require_positive(self, "score_std", "logit_temperature")
        require_dropout(self, "label_smoothing")
        require_non_negative(self, "lm_coef", "ngram_weight", "linear_ngram_count")


@strict
class DecoderConfig(BaseConfig):
    """
    Args:
        hidden_size, num_hidden_layers: of the decoder. Its first layer's state is the attention's query, and
            the layers above it read the context.
        cell: "lstm", "gru", or "rnn" for the plain tanh cell.
        attention_size: the rows of W in `v · tanh(W [h; encoder_states])`.
        input_feeding: the classic arrangement, in which each step also reads the previous step's context.
            Training must then run one token at a time.
        dropout: on the inputs of every layer; a third of it on the state that the softmax reads.
        label_smoothing: the fraction of each target's probability that training spreads over the vocabulary.
            The loss in evaluation mode is plain cross-entropy.
        decoder_start_token_id: by default `bos_token_id`.
    """

    keys_to_ignore_at_inference = ["cache"]

    vocab_size: int = 8000
    embedding_size: int = 256
    hidden_size: int = 512
    num_hidden_layers: int = 1
    cell: str = "lstm"
    attention_size: int = 128
    input_feeding: bool = False
    dropout: float | int = 0.3
    label_smoothing: float | int = 0.0
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    decoder_start_token_id: int | None = None
    is_encoder_decoder: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if self.decoder_start_token_id is None:
            self.decoder_start_token_id = self.bos_token_id
        super().__post_init__(**kwargs)

    def validate_decoder(self) -> None:
        require_positive(self, "vocab_size", "embedding_size", "hidden_size", "num_hidden_layers", "attention_size")
        require_dropout(self, "dropout", "label_smoothing")
        require_choice(self, "cell", ("lstm", "gru", "rnn"))
        if not self.is_encoder_decoder:
            raise ValueError("is_encoder_decoder is False, but must be True for this model.")
