"""Loading a model, and running it from tap to tap."""
