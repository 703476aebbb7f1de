"""Results files, sidecars, job journals and overwrite protection."""
