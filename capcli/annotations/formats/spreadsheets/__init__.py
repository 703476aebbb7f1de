"""One reader per spreadsheet format. Each yields `Sheet`s of displayed cell text."""
