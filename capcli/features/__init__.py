"""Feature extraction and storage."""
