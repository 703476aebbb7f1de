"""Excel number formats: from a stored value to the text that the cell displays."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import xlfmt
from xlrd.formatting import std_format_strings

_ISO_DATE, _ISO_TIME = "yyyy-mm-dd", "hh:mm:ss"
_ISO_DATETIME = f"{_ISO_DATE} {_ISO_TIME}"
# Built-in date formats that follow the viewer's regional settings (ECMA-376, part 1, 18.8.30).
_REGIONAL_DATE_IDS = frozenset((14, 22, *range(27, 37), *range(50, 59), *range(71, 82)))
_REGIONAL_CURRENCY_IDS = frozenset((5, 6, 7, 8, 42, 44))
_MAX_DATE_SERIAL = 2_958_466  # 10000-01-01
_SECONDS_PER_DAY = 86_400

_LITERAL = r'"[^"]*"|[\\_*].|\[(?!(?:h+|m+|s+)\])[^\]]*\]'
_NON_DATE_TOKEN = re.compile(rf"{_LITERAL}|general|e[+-]|am/pm|a/p", re.IGNORECASE)
_LITERAL_OR_DATE_DOT = re.compile(rf"{_LITERAL}|\.(?!0)", re.IGNORECASE)
_LOCALE_TAG = re.compile(r"\[\$-([^\]]*)\]")
_ENGLISH_LOCALE = re.compile(r"[0-9a-f]*[048c]09|0*9|en(-\w+)?")
# System date and time formats, non-Gregorian calendars and non-Latin numerals.
_REGIONAL_TAG = re.compile(r"\[(\$-(f[48]00|x-sys|(?!0*1?01....\])\w{5,8}\])|dbnum|natnum)")


@dataclass(frozen=True, slots=True)
class NumberFormat:
    """A format code, prepared for xlfmt."""

    code: str = ""  # empty for General
    is_date: bool = False
    is_regional: bool = False  # the displayed text depends on settings outside the file
    date_step_seconds: int = 0  # the smallest displayed unit; 0 for fractions of a second
    has_text_section: bool = False
    date1904: bool = False

    def format_number(self, value: float) -> tuple[str, bool]:
        """Return the cell's text, and whether it is known to equal the displayed text."""
        if not self.code and not self.is_date:
            return format_general(value), not self.is_regional
        if not math.isfinite(value) or (self.is_date and not 0 <= value < _MAX_DATE_SERIAL):
            return format_general(value), False
        if self.is_regional:
            code = _ISO_TIME if value < 1 else _ISO_DATETIME if value % 1 else _ISO_DATE
            return _format_value(value, code, self.date1904), False
        if self.date_step_seconds:
            # Excel rounds to seconds and truncates larger units, whereas xlfmt rounds them.
            seconds = round(value * _SECONDS_PER_DAY)
            value = (seconds - seconds % self.date_step_seconds) / _SECONDS_PER_DAY
        try:
            return _format_value(value, self.code, self.date1904), True
        except ArithmeticError, LookupError, ValueError:
            return format_general(value), False

    def format_text(self, text: str) -> str:
        """Apply the format's text section, as in `"S-"@`."""
        return _format_value(text, self.code, False) if self.has_text_section else text


GENERAL = NumberFormat()


def format_general(value: float) -> str:
    """Format with all 15 stored digits, since General's rounding depends on the column width."""
    return str(int(value)) if value.is_integer() and abs(value) < 1e21 else f"{value:.15g}"


def resolve_number_format(
    format_id: int, custom_codes: Mapping[int, str], date1904: bool
) -> NumberFormat:
    """Look up `format_id` in the workbook's `custom_codes`, then in the built-in formats."""
    if format_id in custom_codes:
        return parse_number_format(custom_codes[format_id], date1904)
    if format_id in _REGIONAL_DATE_IDS:
        return NumberFormat(is_date=True, is_regional=True, date1904=date1904)
    if format_id in _REGIONAL_CURRENCY_IDS:
        return NumberFormat(is_regional=True)
    return parse_number_format(std_format_strings.get(format_id, ""), date1904)


def parse_number_format(code: str, date1904: bool) -> NumberFormat:
    """Classify a format `code`, and rewrite the parts that xlfmt would misread."""
    lowercase_code = code.lower()
    tokens = _NON_DATE_TOKEN.sub("", lowercase_code)
    if _LOCALE_TAG.sub("", lowercase_code).strip() in ("", "general", "@", "standard"):
        return GENERAL
    is_date = bool(re.search("[ymdhs]", tokens))
    locale = _LOCALE_TAG.search(lowercase_code)
    is_english = not locale or _ENGLISH_LOCALE.fullmatch(locale[1])
    has_localized_words = re.search("mmm|ddd|/p", tokens + "/p" * ("am/pm" in lowercase_code))
    if (
        _REGIONAL_TAG.search(lowercase_code)
        or (has_localized_words and not is_english)
        or re.search("[abegjtr]|nn|午", tokens)  # eras, weekdays and translated tokens
    ):
        return NumberFormat(is_date=is_date, is_regional=True, date1904=date1904)
    code = _LOCALE_TAG.sub("", code)
    if is_date:
        code = _LITERAL_OR_DATE_DOT.sub(lambda match: r"\." if match[0] == "." else match[0], code)
    return NumberFormat(
        code,
        is_date,
        date_step_seconds=_get_date_step_seconds(tokens) if is_date else 0,
        has_text_section="@" in tokens,
        date1904=date1904,
    )


@lru_cache(maxsize=2**14)
def _format_value(value: float | str, code: str, date1904: bool) -> str:
    return xlfmt.format_value(value, code, date1904).strip()


def _get_date_step_seconds(tokens: str) -> int:
    if "s" in tokens:
        return 0 if ".0" in tokens else 1
    if re.search(r"h[^ymd]*m|\[m", tokens):
        return 60
    return 3600 if "h" in tokens else 1
