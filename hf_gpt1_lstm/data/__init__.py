"""Users' files in, rows and lines out. Nothing here knows a task or a model."""
