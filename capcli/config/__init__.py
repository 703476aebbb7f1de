"""Option declarations, each with its help text and valid range, and stored configurations."""
