"""Loading models and tokenizers, and the model that a run starts from."""
