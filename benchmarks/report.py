"""Printing results as the docs hold them."""

import os
import platform
from collections.abc import Iterable, Sequence

from harness import markdown


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{markdown.table(head, *rows)}", flush=True)


def machine() -> str:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return f"{python}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores"
