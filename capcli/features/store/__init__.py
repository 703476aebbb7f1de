"""The content-addressed feature store. docs/storage-formats.md describes its files."""
