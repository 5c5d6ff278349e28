"""Output in which other people's text stays text."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

# Terminal controls, line separators, what reverses the direction of text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNBOUNDED = 400


def plain(text: str, lines: bool = False) -> str:
    """With each control character as its escape, in a form that TOML reads back."""
    kept = "\n\t" if lines else ""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in kept else f"\\u{ord(found[0]):04x}", text)


def open_console(stderr: bool = False) -> "Console":
    """It reads no markup. In a pipe it does not wrap tables to a width that nobody has."""
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNBOUNDED
    return console


def table(columns: list[str], rows: list[list[str | int | None]]) -> "Table":
    """Numbers stand to the right, and None is unknown."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="dim")
    for name, *cells in zip(columns, *rows, strict=True):
        is_text = any(isinstance(cell, str) for cell in cells)
        result.add_column(name, justify="left" if is_text else "right", overflow="fold", no_wrap=name == "id")
    for row in rows:
        result.add_row(
            *(plain(cell) if isinstance(cell, str) else "unknown" if cell is None else f"{cell:,}" for cell in row)
        )
    return result


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
