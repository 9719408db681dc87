"""Loading a model and running it from tap to tap; heads; the early-exit networks."""
