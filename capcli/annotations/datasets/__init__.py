"""One reader per `preprocess` subcommand, and sources of sample data."""
