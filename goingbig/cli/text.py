"""Plain text that reads the same in a terminal of 80 columns and through a pipe."""

from __future__ import annotations

import os
import re
import shlex
import sys
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 80
NO_BREAK = "\N{NO-BREAK SPACE}"


def heading(text: str) -> str:
    plain = (
        not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    )
    return paragraph(text) if plain else f"\033[1m{paragraph(text)}\033[0m"


def paragraph(text: str, first: str = "", rest: str | None = None) -> str:
    """Wrapped text. Paths, and flags with their values, stay whole so that they can be copied."""
    return textwrap.fill(
        re.sub(r"(--[\w-]+) (?!--)", rf"\1{NO_BREAK}", text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_on_hyphens=False,
        break_long_words=False,
    ).replace(NO_BREAK, " ")


def facts(labelled: Iterable[tuple[str, str]]) -> str:
    """Paragraphs beside their labels, without the empty ones."""
    return "\n".join(paragraph(text, f"{label:<10}") for label, text in labelled if text)


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """A line a row. The columns at the `left` indices are aligned left, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def command(words: Sequence[str], redirection: str = "") -> str:
    """A shell command over several lines, each flag beside its values."""
    groups: list[str] = []
    for word in map(shlex.quote, words):
        if word.startswith("--") or not groups:
            groups.append(word)
        else:
            groups[-1] += f" {word}"
    lines = [f"  {groups[0]}"]
    for group in filter(None, [*groups[1:], redirection]):
        if len(lines[-1]) + len(group) + len("  \\") > WIDTH:
            lines.append(f"    {group}")
        else:
            lines[-1] += f" {group}"
    return " \\\n".join(lines)


def show(sections: Iterable[str]) -> None:
    """Print with a blank line between sections."""
    print("\n\n".join(filter(None, sections)))
