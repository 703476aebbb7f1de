"""Escaping of CSV cells that a spreadsheet would evaluate as formulas, and its inverse."""

import re

# Leading apostrophes are included, so that a cell which already looks escaped is restored exactly.
_FORMULA_START = re.compile(r"'*[=+\-@\t\r]")
ESCAPED_FORMULA = re.compile(r"'+[=+\-@\t\r]")
# A function call, a DDE command and an external reference each need a character outside this set.
_PLAIN_ID = re.compile(r"[-+@][\w ./@-]*")
_OPERAND = r"(?:[\d.]+|[A-Z]{1,3}\d+)"
_ARITHMETIC = re.compile(rf"(?!.[\d.]+$)(?:[-+@/ ]+{_OPERAND})+")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would parse `text` as a formula."""
    return f"'{text}" if _FORMULA_START.match(text) else text


def escape_id(image_id: str) -> str:
    """Like `escape_formula`, but keep an id such as `-dQw4.jpg`, which cannot be evaluated."""
    is_plain = _PLAIN_ID.fullmatch(image_id) and not _ARITHMETIC.fullmatch(image_id)
    return image_id if is_plain else escape_formula(image_id)


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula` and `escape_id`."""
    return cell[1:] if ESCAPED_FORMULA.match(cell) else cell
