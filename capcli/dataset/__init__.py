"""Records, splits, duplicate detection and the dataset file."""
