"""The default settings of a text classifier from a pretrained GPT-1, derived from the size of the data."""

from typing import Any

from hf_gpt1_lstm.loading.bidirectional_defaults import MAX_CLASS_NAME_ROWS_PER_CLASS

TRAINABLE_BLOCKS = 8


def derive_gpt1_defaults(block_count: int, row_count: int, class_count: int, is_multi_label: bool) -> dict[str, Any]:
    """The fewer rows a class has, the more often each is repeated."""
    # The embeddings stay trainable in a small model, whose vocabulary may have gained entries.
    trainable_blocks = TRAINABLE_BLOCKS if block_count > TRAINABLE_BLOCKS else None
    rows_per_class = row_count / max(class_count, 2)
    defaults = {"pool_layers": True, "lm_coef": 0, "trainable_blocks": trainable_blocks}
    defaults |= {"epochs": max(round(14 / rows_per_class**0.25), 1), "batch_size": 32 if row_count >= 500 else 16}
    if is_multi_label:
        return defaults | {"label_smoothing": 0.06, "ngram_weight": 2}
    class_name_rows = 2 if rows_per_class < MAX_CLASS_NAME_ROWS_PER_CLASS else 0
    return defaults | {"label_smoothing": 0.1, "ngram_weight": 0.5, "class_name_rows": class_name_rows}
