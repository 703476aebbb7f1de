"""Inference: generate and score text from a model and image features."""
