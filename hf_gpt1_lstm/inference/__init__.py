"""Running a trained model: generation, decoding and scoring."""
