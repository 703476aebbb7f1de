"""Train a decoder on a dataset's features."""
