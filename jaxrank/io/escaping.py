"""The escapes that keep a label inert in a spreadsheet or a terminal, and their inverse."""

import re

_CONTROL_CLASS = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_CONTROL = re.compile(_CONTROL_CLASS)
# The codes of the control characters and of a backslash. `\t` would be ambiguous in `DOMAIN\tom`.
_CODE = r"(x(?:[0189][0-9a-f]|7f|5c)|u202[89a-e]|u206[6-9])"
_ESCAPED = re.compile(rf"\\{_CODE}")
_UNSAFE = re.compile(rf"{_CONTROL_CLASS}|\\(?={_CODE})")
_FORMULA = re.compile(r"^(?='* *[=+\-@])(?![+-]\d+\.?\d*$)", re.MULTILINE)


def escape_control_characters(label: object) -> str:
    """Escape terminal control characters and bidirectional overrides, for display."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(label))


def escape_labels(labels: list[object]) -> str:
    """Return one escaped label per line. One long string is far faster than many short ones."""
    lines = "\n".join(map(str, labels))
    is_printable = lines.count("\n") < len(labels) and lines.replace("\n", "").isprintable()
    if not is_printable or "\\" in lines:
        lines = "\n".join(_UNSAFE.sub(_format_code, str(label)) for label in labels)
    return _FORMULA.sub("'", lines) if any(symbol in lines for symbol in "=+-@") else lines


def unescape_label(text: str) -> str:
    """Invert `escape_labels` for one label."""
    if text.startswith("'") and _FORMULA.match(text[1:]):
        text = text[1:]
    return _ESCAPED.sub(lambda match: chr(int(match[1][1:], 16)), text)


def _format_code(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
