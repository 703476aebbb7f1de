"""Device selection, memory allocation, prefetching and distributed execution."""
