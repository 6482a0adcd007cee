"""Local copies of the released GPT-1 with one thing changed, for a variant to start from."""

from collections.abc import Callable
from pathlib import Path

from transformers import OpenAIGPTTokenizer, set_seed

from hf_gpt1_lstm import GPT1Config, GPT1ForCausalLM, TrainingError, load_tokenizer
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1
from hf_gpt1_lstm.loading.pretrained import suppress_transformers_logs

# The two sets of rules differ on each of these: a clitic, an abbreviation, a number, an accent and a line end.
PROBE = "Mr. Lee doesn't pay 3.50 at the café...\nHe cannot."


def save_with_upstream_tokenizer(released: str, directory: Path) -> None:
    """`load_tokenizer` would replace the upstream class's rules, so they are saved under our tokenizer's class."""
    upstream, tokenizer = OpenAIGPTTokenizer.from_pretrained(released), load_tokenizer(released)
    for part in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(tokenizer.backend_tokenizer, part, getattr(upstream.backend_tokenizer, part))
    tokenizer.save_pretrained(directory)
    GPT1ForCausalLM.from_pretrained(released, use_safetensors=True).save_pretrained(directory)
    if load_tokenizer(directory).encode(PROBE) != upstream.encode(PROBE):
        raise TrainingError("The copy's tokenizer has lost the upstream rules, so this variant would compare nothing.")


def save_with_random_weights(released: str, directory: Path) -> None:
    load_tokenizer(released).save_pretrained(directory)
    GPT1ForCausalLM(GPT1Config.from_pretrained(released)).save_pretrained(directory)


CHANGES: dict[str, Callable[[str, Path], None]] = {
    "stock-tokenizer": save_with_upstream_tokenizer,
    "random-weights": save_with_random_weights,
}


def create_model_variant(change: str, parent: Path, seed: int, released: str = RELEASED_GPT1) -> Path:
    """Made once, and named only when it is whole."""
    directory = parent / f"openai-gpt-{change}"
    if not directory.exists():
        set_seed(seed)
        with suppress_transformers_logs():
            CHANGES[change](released, parent / "draft")
        (parent / "draft").rename(directory)
    return directory
