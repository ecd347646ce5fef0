"""Random, smooth and absorbed effects: their priors, and what they add to a row."""
