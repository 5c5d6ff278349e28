"""A new window's first user message."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transom.history.steps import Cut, Handoff, Opening, Window
from transom.history.words import words_of
from transom.window import fragments
from transom.window.cutter import Cutter
from transom.window.prompts import escape, prompts, tagged
from transom.window.rollover import work
from transom.window.rollover.kept import Kept
from transom.window.rollover.ledger import Ledger
from transom.window.rollover.quotes import (
    LEAST_QUOTE,
    SHORT_BYTES,
    Quote,
    exchange_quotes,
    fitted,
    size_of,
)
from transom.window.rollover.sections import EDITED_MESSAGES, MOST_TRAIL_TOKENS, Section, most_for, percent, share_out
from transom.window.rollover.trail import Trail
from transom.window.rollover.work import FENCE_OVERHEAD
from transom.window.settings import Budget

# A word with a digit, a path or an identifier, or a word with a capital that does not begin its sentence.
_NAME_OR_NUMBER = re.compile(r"\b(?:\w*\d\w*|\w+[_./]\w[\w./]*)|(?<=[\w,] )[A-Z]\w+", re.ASCII)
_FEWEST_NAMES = 3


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
        self._cutter = cutter
        self._budget = budget
        self._window = window
        self._kept = kept
        self._room = room
        self._trail = Trail(cutter, kept)
        self._ledger = Ledger(cutter, kept.survey, kept.start)
        setting = budget.user_trail_max_tokens
        self._for_rules = most_for(Section.RULES, room) if setting is None else setting
        self._rules_size = size_of(self._trail.quotes(self._for_rules, 0), cutter.meter)
        for_others = min(most_for(Section.TRAIL, room), MOST_TRAIL_TOKENS)
        self._for_all = self._rules_size + for_others if setting is None else setting

    def wanted(self) -> dict[Section, int]:
        """What each section would take if it had its largest share."""
        meter, room = self._cutter.meter, self._room
        trail = size_of(self._trail.quotes(self._for_rules, self._for_all), meter)
        texts = self._texts({section: most_for(section, room) for section in Section})
        # A section that is written again within its own size must come out the same.
        sizes = {section: meter.elements(text) + 4 * FENCE_OVERHEAD for section, text in texts.items() if text}
        sizes[Section.NOTES] = sizes.get(Section.NOTES, 0) + meter.count(", ".join(self._window.notes))
        before_request = size_of(self._text_before_request(), meter)
        sizes[Section.TEXT_BEFORE_REQUEST] = min(before_request, most_for(Section.TEXT_BEFORE_REQUEST, room))
        return {Section.RULES: self._rules_size, Section.TRAIL: max(0, trail - self._rules_size), **sizes}

    def write(self, shape: Shape, timing: str, extra: Iterable[str] = ()) -> tuple[Opening, tuple[Cut, ...]]:
        """Returns the opening, and the cuts in the messages that stand beside it."""
        cutter, kept, texts, wanted = self._cutter, self._kept, prompts().opening, self.wanted()
        history, given = cutter.history, share_out(wanted, shape.space, self._room)
        sections, start = self._texts(given), kept.start + shape.exchange
        for_trail = given[Section.RULES] + given[Section.TRAIL]
        if for_trail == wanted[Section.RULES] + wanted[Section.TRAIL]:
            trail = self._trail.quotes(self._for_rules, self._for_all)
        else:
            trail = self._trail.quotes(given[Section.RULES], for_trail)
        quotes = [*self._clipped(self._required_beside(trail), shape.kept_level), *trail]
        quotes += fitted(self._text_before_request(), cutter, given[Section.TEXT_BEFORE_REQUEST])
        sizes = {at: sum(tokens for _, tokens in history[at].media) for at in kept.media}
        media = tuple(at for at, size in sizes.items() if not shape.kept_level or size <= shape.kept_level)
        closing = [
            self._newest(start),
            timing if sections[Section.HANDOFF] else "",
            texts.files if any(history.facts.calling[: kept.start]) else "",
        ]
        lines = [
            texts.begin.format(number=self._window.number),
            texts.client if any(quote.tag == "client_message" for quote in quotes) else "",
            *self._entries(quotes, media, has_handoff=bool(sections[Section.HANDOFF])),
            texts.data if any(sections.values()) else "",
            *sections.values(),
            *self._edits(),
            *self._exchange(kept.start, start, shape.exchange_level),
            *extra,
            " ".join(filter(None, closing)),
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
            tuple(sorted({one.at for one in quotes if len(one.text) >= kept.traits[one.at].length > 0})),
            tuple(sorted({*(one.at for one in quotes), *range(kept.start, start), *self._edited_positions()})),
        )
        return opening, cutter.cuts((*kept.before, *kept.after), shape.kept_level) if shape.kept_level else ()

    def _text_before_request(self) -> list[Quote]:
        """A request in the tail has that text beside it already."""
        history, kept = self._cutter.history, self._kept
        if kept.newest is None or kept.newest >= kept.start or kept.traits[kept.newest].typed > SHORT_BYTES:
            return []
        held = {*kept.quotes, *kept.before, *kept.after}
        reply = [at for at in history.reply_before(kept.newest) or () if at not in held]
        texts = {at: history[at].text[history[at].thought_length :] for at in reply}
        return [Quote(at, "assistant_message", text) for at, text in texts.items() if text.strip()]

    def _required_beside(self, trail: list[Quote]) -> Iterator[Quote]:
        """Pinned text is not quoted a second time where the trail has it."""
        in_trail = {one.at: one.pins() for one in trail if one.at in self._kept.pinned}
        for quotes in self._kept.quotes.values():
            yield from quotes
        for at, quotes in self._kept.pinned.items():
            yield from (quote for quote in quotes if quote.pins() != in_trail.get(at))

    def _texts(self, given: dict[Section, int]) -> dict[Section, str]:
        cutter, kept, window = self._cutter, self._kept, self._window
        state = work.working_state(
            cutter, kept.survey, kept.start, self._budget.keep_tools, given[Section.WORKING_STATE]
        )
        return {
            Section.EARLIER_HANDOFF: self._earlier_handoff(given[Section.EARLIER_HANDOFF]),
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

    def _earlier_handoff(self, allowance: int) -> str:
        """It stays for the one window after a handoff that has lost most of its names and numbers."""
        window, heading = self._window, prompts().opening.earlier_handoff
        if not (window.handoff and window.earlier_handoffs) or window.handoff.window < window.number - 1:
            return ""
        earlier = window.earlier_handoffs[-1]
        names = {name.rstrip(".") for name in _NAME_OR_NUMBER.findall(earlier.text)}
        lost = {name for name in names if name not in window.handoff.text}
        if len(names) < _FEWEST_NAMES and not earlier.text.isascii():
            # Other scripts have no such names, so all the words count.
            names = words_of(earlier.text)
            lost = names - words_of(window.handoff.text)
        if len(names) < _FEWEST_NAMES or 2 * len(lost) <= len(names):
            return ""
        text = self._handoff(earlier, allowance - self._cutter.meter.constant(heading))
        return text and f"{heading}\n{text}"

    def _entries(self, quotes: list[Quote], media: tuple[int, ...], has_handoff: bool) -> Iterator[str]:
        """The quotes in time order, with a mark for each run of messages that is left out."""
        history, kept, texts = self._cutter.history, self._kept, prompts().opening
        by_index: dict[int, list[Quote]] = {}
        for quote in quotes:
            by_index.setdefault(quote.at, []).append(quote)
        for at in kept.media:
            by_index.setdefault(at, [Quote(at, "user_message", "")])
        missing = self._trail.newest_missing(quotes)
        if missing is not None:
            handoff = self._window.handoff
            is_newer = has_handoff and handoff and handoff.through > missing
            yield f"{texts.older} {texts.handoff_is_newer}" if is_newer else texts.older
        following = history.head
        for at in (*sorted({*by_index, *kept.before, *kept.after}), kept.start):
            if at > following:
                yield self._gap(following, at - 1)
            is_first_after_missing = missing is not None and following - 1 <= missing < at
            if is_first_after_missing and at < kept.start:
                yield texts.latest
            following = at + 1
            for quote in by_index.get(at, ()):
                place = "below" if at in media else "left out"
                yield quote.written(history, f' attachments="{place}"' if kept.traits[at].has_attachments else "")

    def _gap(self, first: int, last: int) -> str:
        id_of = self._cutter.history.id_of
        return prompts().gap.format(ids=f"#{id_of(first)}" if first == last else f"#{id_of(first)} to #{id_of(last)}")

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
            handoff, notes = self._window.handoff, self._window.notes
            # The old text is not stored, so the change cannot be found. It matters where the record repeats the text.
            recorded = words_of(handoff.text if handoff else "", *notes.values())
            yield from (quote.about(recorded, self._cutter, level).written(history) for quote in quotes)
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
                yield quote.written(self._cutter.history)
            else:
                yield self._gap(left_out[0].at, left_out[-1].at)

    def _newest(self, tail_start: int) -> str:
        """Whether that message is still to be answered is for the handoff to say. One in a result may be forged."""
        newest, texts = self._kept.newest, prompts().opening
        if newest is None:
            return ""
        if self._kept.traits[newest].typed_in_result:
            return ""
        if newest >= tail_start:
            return texts.newest_below
        followed = len(self._kept.traits) - newest - 1
        return texts.newest_above.format(id=self._cutter.history.id_of(newest), n=followed)

    def _clipped(self, quotes: Iterable[Quote], level: int) -> list[Quote]:
        return [quote.clipped(self._cutter, level) if level else quote for quote in quotes]


def frame_size(cutter: Cutter, budget: Budget, tools: tuple[str, ...]) -> int:
    """The tokens of an opening that quotes nothing."""
    texts = prompts().opening
    frame = [texts.begin, texts.older, texts.latest, texts.data, texts.newest_above, texts.after_all, texts.files]
    frame.append(fragments.seed(budget, tools))
    return 2 * FENCE_OVERHEAD + cutter.meter.constant("\n".join(frame))
