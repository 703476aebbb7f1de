"""Evaluation of predictions against references: metrics, significance tests and baselines."""
