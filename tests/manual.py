"""The manual's Python examples, each with the output that stands after it."""

import re
from typing import NamedTuple

from tests.cli import ROOT

ANSWER = "Henry Winstanley built it."
LIBRARY_PAGE = (ROOT / "docs/library.md").read_text()
_BLOCKS = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    code: str
    output: str


def examples_in(text):
    return [Example(*found) for found in _BLOCKS.findall(text)]


def section(heading):
    """Of the library's page, down to the next heading of the same level or a higher one."""
    level = heading.count("#")
    return re.search(rf"^{re.escape(heading)}\n.*?(?=^#{{1,{level}}} |\Z)", LIBRARY_PAGE, re.MULTILINE | re.DOTALL)[0]
