"""What a trained model needs on the Hub."""
