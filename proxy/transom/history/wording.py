"""How much a text reads like a standing instruction, by the cues in `data/rules.toml`."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from transom.lru import Memo

# Rules are looked for at the two ends of a long message: its middle is what was pasted.
_READ_AT_EACH_END = 1500
_START_OF_A_REPLY = 160
_SENTENCE = re.compile(r"(?:[^.!?\n。！？]|[.!?](?=\S))+[.!?。！？]*")
_CLAUSE_END = re.compile(r"[,;:，；：]\s*|\s[-–—]\s|—")
_LIST_MARKS = "-*#>0123456789.) "


class Force(IntEnum):
    """Up to `RULE`, it is a sentence's points."""

    NONE = 0
    HINT = 1
    LIKELY = 2
    RULE = 3
    CORRECTION = 4


class Sentence(NamedTuple):
    text: str
    force: Force
    second_thought: bool
    """It is a correction if it follows a rule."""


class _Patterns(NamedTuple):
    fillers: re.Pattern[str]
    assent: re.Pattern[str]
    corrections: re.Pattern[str]
    second_thoughts: re.Pattern[str]
    cues: list[tuple[int, re.Pattern[str]]]


_judged: Memo[int, tuple[Force, bool]] = Memo(50_000)


def sentences(text: str) -> Iterator[Sentence]:
    if len(text) > 2 * _READ_AT_EACH_END:
        text = f"{text[:_READ_AT_EACH_END]}\n{text[-_READ_AT_EACH_END:]}"
    for sentence in filter(None, map(str.strip, _SENTENCE.findall(text))):
        yield Sentence(sentence, *_judged.get(hash(sentence)) or _judged.keep(hash(sentence), _judge(sentence)))


def assents(reply: str) -> bool:
    """Whether the model took the message before this reply for a rule."""
    return bool(_patterns().assent.search(_plain(reply[:_START_OF_A_REPLY])))


def _judge(sentence: str) -> tuple[Force, bool]:
    patterns = _patterns()
    clauses = _CLAUSE_END.sub("\n", _plain(sentence).lstrip(_LIST_MARKS))
    bare = patterns.fillers.sub("", clauses)
    points = sum(points for points, cue in patterns.cues if cue.search(bare))
    force = Force(min(max(points, Force.NONE), Force.RULE))
    second_thought = bool(patterns.second_thoughts.search(clauses))
    if patterns.corrections.search(bare) or (second_thought and force is Force.RULE):
        force = Force.CORRECTION
    return force, second_thought


def _plain(text: str) -> str:
    return text.lower().replace("’", "'")


@cache
def _patterns() -> _Patterns:
    def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
        return re.compile("|".join(patterns), re.MULTILINE | re.DOTALL)

    table = tomllib.loads((files("transom") / "data/rules.toml").read_text("utf-8"))
    return _Patterns(
        any_of([f"^(?:(?:{table['fillers']}) *)+"]),
        any_of([table["assent"]]),
        any_of(table["corrections"]),
        any_of(table["second_thoughts"]),
        [(cue["points"], any_of(cue["patterns"])) for cue in table["cues"].values()],
    )
