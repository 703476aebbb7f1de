"""The workspace directory layout, run directories and atomic file writes."""
