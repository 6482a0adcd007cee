"""One module for each task: its columns, encoding, model class, predictions and metrics."""
