"""One parser per annotation file format."""
