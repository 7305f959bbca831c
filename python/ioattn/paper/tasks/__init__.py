"""The data on which the experiments train: generated from a seed, or read from a user's files."""
