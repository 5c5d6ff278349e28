"""A new window's first user message."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transom.history.history import History
from transom.history.items import Role
from transom.history.steps import Cut, Handoff, Opening, Window
from transom.history.traits import kept_texts
from transom.window import fragments
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover import work
from transom.window.rollover.kept import QUOTE_OVERHEAD, Kept, Quote, quotes_of
from transom.window.rollover.ledger import Ledger
from transom.window.rollover.sections import EDITED_MESSAGES, MOST_TRAIL_TOKENS, Section, most_for, percent, share_out
from transom.window.rollover.trail import Trail
from transom.window.rollover.work import FENCE_OVERHEAD
from transom.window.settings import Budget

LEAST_QUOTE = 80


class Shape(NamedTuple):
    """All that is needed to write an opening again after the client has edited what it quotes. 0 stands for whole."""

    room: int
    space: int
    """The tokens for its sections together."""
    kept_level: int = 0
    """No part that must be kept is larger than this."""
    exchange: int = 0
    """The number of messages before the tail that are quoted whole, as they cannot stand in it."""
    exchange_level: int = 0


class Writer:
    """Writes the opening of `window`, whose notes, handoff and tools are set."""

    def __init__(self, cutter: Cutter, budget: Budget, window: Window, kept: Kept, room: int) -> None:
        self._cutter, self._budget, self._window, self._kept, self._room = cutter, budget, window, kept, room
        self._trail, self._ledger = Trail(cutter, kept), Ledger(cutter, kept.traits, kept.start)
        setting = budget.user_trail_max_tokens
        self._for_all = min(most_for(Section.TRAIL, room), MOST_TRAIL_TOKENS) if setting is None else setting
        self._for_rules = most_for(Section.RULES, room) if setting is None else setting

    def wanted(self) -> dict[Section, int]:
        """What each section would take if it had its largest share."""
        meter, room = self._cutter.meter, self._room
        rules, trail = (self._size(self._trail.quotes(self._for_rules, most)) for most in (0, self._for_all))
        texts = self._texts({section: most_for(section, room) for section in Section})
        # A section that is written again within its own size must come out the same.
        sizes = {section: meter.count(text) + 4 * FENCE_OVERHEAD for section, text in texts.items() if text}
        sizes[Section.NOTES] = sizes.get(Section.NOTES, 0) + meter.count(", ".join(self._window.notes))
        return {Section.RULES: rules, Section.TRAIL: trail - rules, **sizes}

    def write(self, shape: Shape, timing: str, extra: Iterable[str] = ()) -> tuple[Opening, tuple[Cut, ...]]:
        """Returns the opening, and the cuts in the messages that stand beside it."""
        cutter, kept, texts, wanted = self._cutter, self._kept, prompts().opening, self.wanted()
        history, given = cutter.history, share_out(wanted, shape.space, self._room)
        sections, start = self._texts(given), kept.start + shape.exchange
        for_trail = given[Section.RULES] + given[Section.TRAIL]
        has_all = for_trail == wanted[Section.RULES] + wanted[Section.TRAIL]
        trail = self._trail.quotes(*((self._for_rules, self._for_all) if has_all else (for_trail, for_trail)))
        quotes = [*trail, *self._clipped(self._required_beside(trail), shape.kept_level)]
        sizes = {at: sum(tokens for _, tokens in history[at].media) for at in kept.media}
        media = tuple(at for at, size in sizes.items() if not shape.kept_level or size <= shape.kept_level)
        entries = list(self._entries(quotes, media))
        handoff, data = sections[Section.HANDOFF], sections.values()
        lines = [
            texts.begin.format(number=self._window.number),
            *entries,
            *([texts.data, *data] if any(data) else []),
            *self._edits(),
            *self._exchange(kept.start, start, shape.exchange_level),
            *extra,
            " ".join(
                filter(
                    None,
                    (
                        self._current(),
                        timing if handoff else "",
                        texts.files if any(history.facts.calling[: kept.start]) else "",
                    ),
                )
            ),
            fragments.seed(self._budget, self._window.tools),
        ]
        text = tagged("context_opening", "\n".join(filter(None, lines)))
        opening = Opening(
            text,
            history.chain[start],
            len(kept.traits),
            tuple(shape),
            timing,
            media,
            tuple(kept.before),
            tuple(kept.after),
            tuple(sorted({one.at for one in quotes if len(one.text) >= len(history[one.at].text.strip()) > 0})),
            tuple(sorted({*(one.at for one in quotes), *range(kept.start, start), *self._edited_positions()})),
        )
        return opening, cutter.cuts((*kept.before, *kept.after), shape.kept_level) if shape.kept_level else ()

    def _required_beside(self, trail: list[Quote]) -> Iterator[Quote]:
        """Pinned text is not quoted a second time where the trail has it."""
        in_trail = {one.at: one.text for one in trail if one.at in self._kept.pinned}
        for at, quotes in self._kept.quotes.items():
            if at not in in_trail or kept_texts(in_trail[at]) != kept_texts(quotes[0].text):
                yield from quotes

    def _texts(self, given: dict[Section, int]) -> dict[Section, str]:
        cutter, kept, window = self._cutter, self._kept, self._window
        state = work.working_state(
            cutter, kept.traits, kept.start, self._budget.keep_tools, given[Section.WORKING_STATE]
        )
        return {
            Section.HANDOFF: self._handoff(window.handoff, given[Section.HANDOFF]),
            Section.WORKING_STATE: state,
            Section.NOTES: work.notes(cutter.meter, window.notes, given[Section.NOTES]),
            Section.LEDGER: self._ledger.text(given[Section.LEDGER]),
        }

    def _handoff(self, handoff: Handoff | None, allowance: int) -> str:
        if handoff is None or allowance <= 2 * FENCE_OVERHEAD:
            return ""
        text = self._cutter.meter.abridged(handoff.text, allowance - FENCE_OVERHEAD)
        return tagged("handoff", escape(text), f' window="{handoff.window}"')

    def _entries(self, quotes: list[Quote], media: tuple[int, ...]) -> Iterator[str]:
        """The quotes in time order, with a mark for each run of messages that is left out."""
        history, kept = self._cutter.history, self._kept
        by_index: dict[int, list[Quote]] = {at: [Quote(at, "user_message", "")] for at in kept.media}
        for quote in quotes:
            by_index[quote.at] = [*(one for one in by_index.get(quote.at, ()) if one.text), quote]
        following = history.head
        for at in (*sorted({*by_index, *kept.before, *kept.after}), kept.start):
            if at > following:
                yield self._gap(following, at - 1)
            following = at + 1
            for quote in by_index.get(at, ()):
                has_media = history.roles[at] == Role.USER and history[at].media and not history[at].results
                attached = f' attachments="{"below" if at in media else "left out"}"' if has_media else ""
                yield tagged(quote.tag, escape(quote.text), f' id="{history.id_of(at)}"{attached}')

    def _gap(self, first: int, last: int) -> str:
        id_of = self._cutter.history.id_of
        return prompts().gap.format(ids=f"#{id_of(first)}" if first == last else f"#{id_of(first)} to #{id_of(last)}")

    def _quoted(self, quote: Quote) -> str:
        return tagged(quote.tag, escape(quote.text), f' id="{self._cutter.history.id_of(quote.at)}"')

    def _edited_positions(self) -> list[int]:
        positions = (self._cutter.history.position_of(edit.id) for edit in self._window.edits)
        return sorted(at for at in positions if at is not None)

    def _edits(self) -> Iterator[str]:
        """The messages that have changed since the handoff or a note was written. The tail shows its own."""
        history, texts = self._cutter.history, prompts().opening
        edited = self._edited_positions()
        if edited:
            yield texts.edited.format(ids=", ".join(f"#{history.id_of(at)}" for at in edited))
            quotes = [one for at in edited if at < self._kept.start for one in exchange_quotes(history, at, at + 1)]
            level = max(LEAST_QUOTE, percent(self._room, EDITED_MESSAGES) // max(1, len(quotes)))
            yield from map(self._quoted, self._clipped(quotes, level))
        if deleted := [edit.id for edit in self._window.edits if history.position_of(edit.id) is None]:
            yield texts.deleted.format(ids=", ".join(f"#{one}" for one in sorted(deleted)))

    def _exchange(self, start: int, stop: int, level: int) -> Iterator[str]:
        if start < stop:
            yield prompts().opening.exchange
        quotes = self._clipped(exchange_quotes(self._cutter.history, start, stop), level)
        # With very many messages, not even the marks of their cuts have space.
        most = max(2, self._room // 3 // LEAST_QUOTE) if level and level <= LEAST_QUOTE else len(quotes)
        if left_out := quotes[most // 2 : len(quotes) - most + most // 2]:
            quotes = [*quotes[: most // 2], Quote(-1, "", ""), *quotes[len(quotes) - most + most // 2 :]]
        for quote in quotes:
            if quote.tag:
                yield self._quoted(quote)
            else:
                yield self._gap(left_out[0].at, left_out[-1].at)

    def _current(self) -> str:
        current, texts = self._kept.current, prompts().opening
        if current is None:
            return ""
        if current < self._kept.start:
            return texts.current_above.format(id=self._cutter.history.id_of(current))
        return texts.current_below

    def _clipped(self, quotes: Iterable[Quote], level: int) -> list[Quote]:
        if not level:
            return list(quotes)
        cutter, most = self._cutter, level - QUOTE_OVERHEAD
        id_of = cutter.history.id_of
        return [one._replace(text=cutter.meter.clip(one.text, most, id_of(one.at), cutter.reader)) for one in quotes]

    def _size(self, quotes: list[Quote]) -> int:
        return sum(QUOTE_OVERHEAD + self._cutter.meter.constant(quote.text) for quote in quotes)


def exchange_quotes(history: History, start: int, stop: int) -> list[Quote]:
    quotes = []
    for at in range(start, stop):
        item = history[at]
        if item.role in (Role.ASSISTANT, Role.SYSTEM):
            quotes.append(Quote(at, f"{item.role.name.lower()}_message", item.own_transcript()))
        else:
            quotes += (Quote(at, "tool_output", result.text) for result in item.results)
            quotes += quotes_of(history, at) if item.role == Role.USER else ()
    return quotes


def frame_size(cutter: Cutter, budget: Budget, tools: tuple[str, ...]) -> int:
    """The tokens of an opening that quotes nothing."""
    texts = prompts().opening
    frame = texts.begin, texts.data, texts.current_above, texts.after_all, texts.files, fragments.seed(budget, tools)
    return 2 * FENCE_OVERHEAD + cutter.meter.constant("\n".join(frame))
