"""Tokenization for metrics, and model vocabularies."""
