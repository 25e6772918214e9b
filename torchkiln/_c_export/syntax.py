"""Writes data as C initialisers."""

from collections.abc import Iterable


def string(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\?')
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(escaped)}"'


def struct(**fields: str | int) -> str:
    """Fields that are 0 or empty are left to C."""
    return braces(f".{name} = {int(v) if isinstance(v, int) else v}" for name, v in fields.items() if v)


def listed(item_type: str, items: Iterable[str | int]) -> str:
    """A TK_LIST."""
    items = list(items)
    return f"{{{len(items)}, (const {item_type}[]){braces(items)}}}" if items else ""


def numbers(items: Iterable[int]) -> str:
    return listed("int64_t", items)


def braces(items: Iterable[str | int]) -> str:
    texts = [str(item) for item in items] or ["0"]
    if len(line := ", ".join(texts)) < 80 or all(text.isdecimal() for text in texts):
        return f"{{{line}}}"
    return "{\n" + "".join(f"  {line}\n" for line in ",\n".join(texts).splitlines()) + "}"
