"""Registration with transformers."""
