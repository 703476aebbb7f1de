"""The command line: one module per subcommand. Commands import slow modules lazily."""
