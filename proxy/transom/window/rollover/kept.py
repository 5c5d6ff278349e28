"""What every window must hold of the messages before its tail."""

from collections import Counter
from typing import NamedTuple

from transom.history.history import History
from transom.history.items import Role
from transom.history.kinds import Kind, blocks, text_of
from transom.history.traits import kept_texts, traits_of
from transom.window.cutter import Cutter
from transom.window.rollover.sections import LATER_SYSTEM_MESSAGES, percent

# This many messages that begin alike are taken for a program's.
_MANY = 4
# So is text of this many bytes that arrives with tool results.
_LONG_WITH_RESULTS = 1000
_MOST_RUNNING = 32
QUOTE_OVERHEAD = 22
"""The tokens of a quote's tags, and of the mark for the gap before it."""


class Quote(NamedTuple):
    at: int
    tag: str
    text: str


class Kept:
    """`start` is where the tail begins, and `horizon` the length of the history when the window opens.

    The first `seeded` assistant messages came with the first request, and are part of it.
    """

    def __init__(self, cutter: Cutter, start: int, horizon: int, seeded: int, room: int) -> None:
        self._cutter, self._history, self.start = cutter, cutter.history, start
        history, self.traits = cutter.history, traits_of(cutter.history, horizon)
        self.users = users = [
            at for at in reversed(list(history.backwards(Role.USER, horizon))) if self.traits[at].kinds
        ]
        self.typed = [at for at in users if self.traits[at].typed]
        alike, beside_results = self._guesses()
        self.guessed = {*alike, *beside_results}
        """These may be a program's, which only lowers their rank."""
        sure = [at for at in self.typed if at not in self.guessed]
        self.current = next(reversed(sure or self.typed), None)

        self.quotes: dict[int, list[Quote]] = {}
        self.pinned: set[int] = set()
        """The user's messages of which only the text in `<keep>` tags is quoted. The trail may have the rest."""
        self.before: list[int] = []
        """The messages that stand as they are, before the opening."""
        self.after: list[int] = []
        self.demoted: list[int] = []
        """The system messages for which there is space only in the trail."""
        first_reply = self._first_reply(seeded)
        self._quote_users(first_reply, {*self.typed[:1], *sure[-1:], *alike[-1:], *beside_results[-1:]})
        self._keep_system_messages(first_reply, room)
        self._keep_exchanges()
        pictured = {*users[:1], self.current, *history.backwards(Role.USER, first_reply)}
        self.media = sorted(
            at for at in pictured if at is not None and at < start and not history[at].results and history[at].media
        )

    def sizes(self) -> list[int]:
        """The tokens of each part, whole."""
        meter, history = self._cutter.meter, self._history
        quoted = [QUOTE_OVERHEAD + meter.constant(quote.text) for quotes in self.quotes.values() for quote in quotes]
        real = [meter.message(history, index) for index in (*self.before, *self.after)]
        return [*quoted, *real, *(sum(tokens for _, tokens in history[index].media) for index in self.media)]

    def _guesses(self) -> tuple[list[int], list[int]]:
        traits, roles = self.traits, self._history.roles
        beginnings = Counter(traits[at].beginning for at in self.typed)
        # No output comes before the first request, so what begins as that does is the person's, under their name.
        beginnings.pop(traits[self.typed[0]].beginning if self.typed else 0, None)
        alike = [at for at in self.typed if beginnings[traits[at].beginning] >= _MANY]
        return alike, [
            at
            for at in self.typed
            if traits[at].typed >= _LONG_WITH_RESULTS
            and beginnings[traits[at].beginning] < _MANY
            and (traits[at].has_results or roles[at - 1] == Role.TOOL)
        ]

    def _first_reply(self, seeded: int) -> int:
        at = -1
        for _ in range(seeded + 1):
            if (at := self._history.roles.find(Role.ASSISTANT, at + 1, self.start)) < 0:
                return self.start
            # A client may move its examples. A reply to the user that a program answers is none of them.
            if self.typed and self.typed[0] < at < self.start - 1 and self.traits[at + 1].kinds == {Kind.PROGRAM}:
                break
        return at

    def _quote_users(self, first_reply: int, requests: set[int]) -> None:
        history, traits = self._history, self.traits
        for at in history.backwards(Role.ASSISTANT, first_reply):
            self.quotes[at] = [Quote(at, "assistant_message", history[at].text)]
        standing = {traits[at].beginning: at for at in self.users if Kind.STANDING in traits[at].kinds}.values()
        for at in filter(self.start.__gt__, self.users):
            if at < first_reply or at in standing:
                self.quotes[at] = quotes_of(history, at)
            elif at in requests:
                self.quotes[at] = [Quote(at, self.tag_of(at), text_of(history[at], Kind.TYPED))]
            # What may be a program's output must not pin itself.
            elif traits[at].keeps and at not in self.guessed:
                typed = text_of(history[at], Kind.TYPED)
                self.quotes[at] = [Quote(at, "user_message", pins := "\n".join(kept_texts(typed)))]
                if pins != typed.strip():
                    self.pinned.add(at)

    def tag_of(self, index: int) -> str:
        return "unverified_message" if index in self.guessed and index != self.current else "user_message"

    def _keep_system_messages(self, first_reply: int, room: int) -> None:
        history, traits, left, seen = self._history, self.traits, percent(room, LATER_SYSTEM_MESSAGES), set[int]()
        for at in history.backwards(Role.SYSTEM, len(traits), history.head):
            is_newest = traits[at].beginning not in seen
            seen.add(traits[at].beginning)
            if at >= self.start or traits[at].changes_tools:
                continue
            if at < first_reply or (is_newest and (left := left - self._cutter.meter.message(history, at)) >= 0):
                self.after.append(at)
            elif traits[at].keeps:
                self.quotes[at] = [Quote(at, "system_message", "\n".join(kept_texts(history[at].text)))]
            elif is_newest:
                self.demoted.append(at)

    def _keep_exchanges(self) -> None:
        """A provider gives these force by their form, so they cannot be quoted."""
        history, running, lasting, compaction = self._history, dict[str, int](), set[int](), None
        for at, one in enumerate(self.traits[: self.start]):
            for call_id in one.ended if running else ():
                running.pop(call_id, None)
            running = {**dict.fromkeys(one.running, at), **running} if one.running else running
            if one.changes_tools and at >= history.head:
                lasting.add(at)
            compaction = at if one.compaction else compaction
        lasting.update(sorted(running.values())[-_MOST_RUNNING:])
        self.before = [] if compaction is None else self._exchange(compaction)
        self.after = sorted(
            {*self.after, *(one for at in lasting for one in self._exchange(at))}.difference(self.before)
        )
        for at in (*self.before, *self.after):
            self.quotes.pop(at, None)

    def _exchange(self, index: int) -> list[int]:
        """A message, with the calls and results that it cannot be parted from."""
        history, traits = self._history, self.traits
        reply = history.reply_before(index + 1) if history.is_reply(index) or traits[index].has_results else None
        if reply is None:
            return [index]
        stop = reply.stop
        while stop < self.start and traits[stop].has_results:
            stop += 1
        whole = [at for at in range(reply.start, stop) if history.roles[at] != Role.ASIDE]
        called = {call.id for at in whole for call in history[at].calls}
        # A late result among them needs its own call, from an earlier reply.
        for call_id in sorted({result.call_id for at in whole for result in history[at].results} - called):
            began = next((at for at in range(reply.start) if call_id in traits[at].running), None)
            whole += [] if began is None else self._exchange(began)
        return sorted(set(whole))


def quotes_of(history: History, index: int) -> list[Quote]:
    """A whole user message, with what a program wrote set apart."""
    quotes: list[Quote] = []
    for kind, text, *_ in blocks(history[index]):
        tag = "user_message" if kind is Kind.TYPED else "client_message"
        same = quotes and quotes[-1].tag == tag
        quotes.append(Quote(index, tag, f"{quotes.pop().text}\n{text}" if same else text))
    return quotes
