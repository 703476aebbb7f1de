"""Column inference and cell parsing, shared by all table formats."""
