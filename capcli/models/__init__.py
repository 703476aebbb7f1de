"""Models that map image features to token probabilities, and their file format."""
