"""The HTTP server and its web page, built on `capcli.api`."""
