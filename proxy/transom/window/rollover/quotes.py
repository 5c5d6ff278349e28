"""A quote of a message in an opening: whose words it holds, how it is shortened, and how it is written."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Set
from itertools import groupby
from typing import NamedTuple

from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import Block, Kind, blocks
from transom.history.wording import Span, pins, sentences
from transom.history.words import words_of
from transom.window.counting import Meter, level
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged

LEAST_QUOTE = 80
SHORT_BYTES = 600
"""A message in which the user typed no more than this is short."""

# The tokens of a quote's tags, and of the mark for the gap before it.
_OVERHEAD = 22
_FIRST_LINES_CHARACTERS = 160
_LONGEST_NAME = 64
_OMISSION = "[…]"
_MOST_SENTENCES_RANKED = 2000
# This is all that is left of a program's reminder when the standing blocks in it have been replaced.
_EMPTY_ELEMENT = re.compile(r"<([\w-]+)>\n</\1>\n?")


class Quote(NamedTuple):
    at: int
    tag: str
    text: str
    labels: str = ""
    """The attributes of its tag, besides the id."""
    in_result: bool = False
    """It came inside a tool result, where a fetched page may have forged it."""

    def size(self, meter: Meter) -> int:
        return _OVERHEAD + meter.constant(self.labels) + meter.constant(self.text)

    def written(self, history: History, more_labels: str = "") -> str:
        return tagged(self.tag, escape(self.text), f' id="{history.id_of(self.at)}"{self.labels}{more_labels}')

    def pins(self) -> list[str]:
        return [self.text[start:stop] for start, stop in pins(self.text)]

    def clipped(self, cutter: Cutter, size: int) -> "Quote":
        """Without its middle, if it is larger than `size`."""
        most = size - _OVERHEAD - cutter.meter.constant(self.labels)
        return self._replace(text=cutter.meter.clip(self.text, most, cutter.history.id_of(self.at), cutter.reader))

    def excerpt(self, spans: Iterable[Span]) -> "Quote":
        """These parts, after the first lines, which are where a person says that the rest is pasted."""
        parts: list[str] = []
        done = 0
        for start, stop in sorted([(0, _FIRST_LINES_CHARACTERS), *spans, (len(self.text), len(self.text))]):
            skipped = self.text[done:start]
            parts.append(f" {_OMISSION} " if skipped.strip() else skipped)
            parts.append(self.text[max(start, done) : stop])
            done = max(done, stop)
        return self._as_excerpt("".join(parts))

    def about(self, words: Set[str], cutter: Cutter, size: int) -> "Quote":
        """If it is larger than `size`, the sentences that have most of these words. Rare words count for more."""
        meter = cutter.meter
        if self.size(meter) <= size:
            return self
        spans = sentences(self.text)[:_MOST_SENTENCES_RANKED]
        shared = {span: words_of(self.text[slice(*span)]) & words for span in spans}
        counts = Counter(word for found in shared.values() for word in found)
        chosen: list[Span] = []
        left = size - self.excerpt(()).size(meter)
        for span in sorted(spans, key=lambda span: -sum(1 / counts[word] for word in sorted(shared[span]))):
            left -= meter.count(f"{self.text[slice(*span)]} {_OMISSION} ")
            if left < 0:
                break
            chosen.append(span)
        return self.excerpt(chosen) if chosen else self.clipped(cutter, size)

    def pinned(self) -> "Quote":
        """The text in `<keep>` tags. Unless the rest is one short line, it comes after the first lines."""
        text = "\n".join(self.pins())
        has_other_lines = self.text.strip().count("\n") > text.count("\n")
        if has_other_lines or len(self.text) - len(text) > _FIRST_LINES_CHARACTERS:
            return self.excerpt(pins(self.text))
        return self._as_excerpt(text)

    def _as_excerpt(self, text: str) -> "Quote":
        if text.split() == self.text.split():
            return self
        return self._replace(text=text, labels=f"{self.labels} {prompts().excerpt}")


def size_of(quotes: Iterable[Quote], meter: Meter) -> int:
    return sum(quote.size(meter) for quote in quotes)


def fitted(quotes: list[Quote], cutter: Cutter, allowance: int) -> list[Quote]:
    """With the largest shortened, so that they all fit. There are none if little would be left of them."""
    sizes = [quote.size(cutter.meter) for quote in quotes]
    if sum(sizes) <= allowance:
        return quotes
    most = level(sizes, allowance)
    return [quote.clipped(cutter, most) for quote in quotes] if most >= LEAST_QUOTE else []


def quotes_of(history: History, at: int, replaced: Set[str] = frozenset()) -> list[Quote]:
    """A whole user message, but for its standing blocks on the `replaced` subjects."""
    return _quotes(history, at, (block for block in blocks(history[at]) if block.subject not in replaced))


def typed_in(history: History, at: int) -> list[Quote]:
    return _quotes(history, at, (block for block in blocks(history[at]) if block.kind is Kind.TYPED))


def standing_in(history: History, at: int, replaced: Set[str]) -> list[Quote]:
    """The standing blocks that still hold. A system message also keeps the text that no client's row knows."""
    if history.roles[at] == Role.SYSTEM:
        text = history[at].text
        for block in blocks(history[at]):
            if block.kind is Kind.TYPED or block.subject in replaced:
                text = text.replace(block.text, "", 1)
        return [Quote(at, "system_message", text.strip())] if text.strip() else []
    standing = (block for block in blocks(history[at]) if block.kind is Kind.STANDING)
    return _quotes(history, at, (block for block in standing if block.subject not in replaced))


def pins_in(quotes: Iterable[Quote]) -> list[Quote]:
    """A fetched page must not be able to pin itself."""
    return [quote.pinned() for quote in quotes if quote.pins() and not quote.in_result]


def exchange_quotes(history: History, start: int, stop: int) -> list[Quote]:
    """These messages, whole. A block inside a result is quoted only as part of that result."""
    quotes = []
    for at in range(start, stop):
        item = history[at]
        if item.role in (Role.ASSISTANT, Role.SYSTEM):
            quotes.append(Quote(at, f"{item.role.name.lower()}_message", item.own_transcript(), _name_label(item)))
        else:
            quotes += (Quote(at, "tool_output", result.text) for result in item.results)
        if item.role == Role.USER:
            quotes += _quotes(history, at, (block for block in blocks(item) if not block.in_result))
    return quotes


def _quotes(history: History, at: int, chosen: Iterable[Block]) -> list[Quote]:
    """Neighbouring blocks from the same source make one quote."""
    item = history[at]
    quotes = []
    for (is_typed, in_result), run in groupby(chosen, lambda block: (block.kind is Kind.TYPED, block.in_result)):
        labels = f" {prompts().in_result}" if in_result else _name_label(item)
        text = "\n".join(block.text for block in run)
        if is_typed:
            quotes.append(Quote(at, "user_message", text, labels, in_result))
        elif text := _EMPTY_ELEMENT.sub("", text):
            quotes.append(Quote(at, "client_message", text, labels, in_result))
    return quotes


def _name_label(item: Item) -> str:
    name = " ".join(item.name[:_LONGEST_NAME].split())
    return f' name="{html.escape(name)}"' if name else ""
