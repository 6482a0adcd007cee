"""Tokenizers: training them on a corpus, converting GPT-1's, and adapting them to tasks."""
