"""The recurrent encoder-decoder's config."""

from huggingface_hub.dataclasses import strict

from .configuration_utils import DecoderConfig, require_positive


@strict
class AttentionSeq2SeqConfig(DecoderConfig):
    """The fields of `DecoderConfig`, and:

    Args:
        encoder_layers: each has both directions.
        encoder_hidden_size: the size of each direction. By default, `hidden_size`.
        copying: adds a pointer, which copies spans of the source. `train` and `init` enable it for a new model.
        token_texts: the text of each token of a byte-pair vocabulary, separated by tabs. With it, the pointer copies
            whole words and literals (numbers, codes, URLs, placeholders); without it, single tokens.
        known_words: the words of the training sources, in lower case and separated by spaces. In evaluation mode,
            another capitalized word is a literal. Training outside `train` clears it, since it adds other words.
        keeps_literals: in evaluation mode, the output cannot end before it has each literal of the source.
        copy_augmentation: in training mode, the fraction of a batch that is trained on again with random names and
            literals. It needs `token_texts`.
    """

    model_type = "attention-seq2seq"

    hidden_size: int = 256
    num_hidden_layers: int = 2
    encoder_layers: int = 1
    encoder_hidden_size: int | None = None
    copying: bool = False
    token_texts: str = ""
    known_words: str = ""
    keeps_literals: bool = False
    copy_augmentation: float | int = 0.125

    @property
    def direction_size(self) -> int:
        return self.encoder_hidden_size or self.hidden_size

    def validate_encoder(self) -> None:
        require_positive(self, "encoder_layers")
        if self.encoder_hidden_size is not None:
            require_positive(self, "encoder_hidden_size")

    def validate_copying(self) -> None:
        if not 0 <= self.copy_augmentation <= 1:
            raise ValueError(f"copy_augmentation is {self.copy_augmentation}, but must be between 0 and 1.")
