"""The training loop that all tasks use, with its optimizers, checkpoints, output directory and log."""
