"""Training objectives (loss functions)."""
