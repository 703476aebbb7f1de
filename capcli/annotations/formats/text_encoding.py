"""Text decoding with encoding detection."""

from capcli.errors import UsageError


def decode_bytes(data: bytes, encoding: str | None) -> tuple[str, str]:
    """Return the text of `data` and its encoding, which is detected if `encoding` is None.

    Raises:
        UnicodeError: `data` is not text in that encoding.
    """
    if encoding is None and not data.isascii():
        import chardet  # slow to import, and most files are ASCII

        encoding = chardet.detect(
            data,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            max_bytes=len(data),
            prefer_superset=True,
            compat_names=False,
        )["encoding"]
    encoding = encoding or "utf-8"
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise UsageError(f"Unknown encoding {encoding!r}.") from error
    if "\0" in text[:16]:
        raise UnicodeError(f"it contains NUL characters in {encoding}")
    return text, encoding
