"""What every window must hold of the messages before its tail."""

from transom.history.items import Role
from transom.history.kinds import Kind
from transom.history.survey import Survey
from transom.window.cutter import Cutter
from transom.window.rollover.quotes import Quote, pins_in, quotes_of, size_of, standing_in, typed_in
from transom.window.rollover.sections import LATER_SYSTEM_MESSAGES, PINS, percent

_MOST_RUNNING = 32


class Kept:
    """`start` is where the tail begins, and `survey` covers the history as it is when the window opens.

    The first `seeded` assistant messages came with the first request, and are part of it.
    """

    def __init__(self, cutter: Cutter, survey: Survey, start: int, seeded: int, room: int) -> None:
        self._cutter = cutter
        self._history = history = cutter.history
        self.start = start
        self.survey = survey
        self.traits = survey.traits
        self.typed = survey.typed
        self.newest = self.typed[-1] if self.typed else None

        self.quotes: dict[int, list[Quote]] = {}
        self.pinned: dict[int, list[Quote]] = {}
        """The text that the user put in `<keep>` tags. The trail may have the rest of those messages."""
        self.before: list[int] = []
        """The messages that stand as they are, before the opening."""
        self.after: list[int] = []
        self.demoted: list[int] = []
        """The system messages for which there is space only in the trail."""
        first_reply = self._first_reply(seeded)
        requests = self._requests()
        self._quote_first_request(first_reply)
        self._quote_standing_and_requests(first_reply, requests)
        self._quote_pins(percent(room, PINS))
        self._keep_system_messages(first_reply, room)
        self._keep_exchanges()
        pictured = {*requests, *history.backwards(Role.USER, first_reply)}
        self.media = sorted(at for at in pictured if at < start and not history[at].results and history[at].media)

    def sizes(self) -> list[int]:
        """The tokens of each part, whole."""
        meter, history = self._cutter.meter, self._history
        quoted = [quote.size(meter) for quotes in (*self.quotes.values(), *self.pinned.values()) for quote in quotes]
        real = [meter.message(history, index) for index in (*self.before, *self.after)]
        return [*quoted, *real, *(sum(tokens for _, tokens in history[index].media) for index in self.media)]

    def has_typed(self, at: int) -> bool:
        """Whether all that the user typed in this message is kept."""
        is_quoted = any(quote.tag == "user_message" for quote in self.quotes.get(at, ()))
        return is_quoted or at in self.before or at in self.after

    def _requests(self) -> set[int]:
        """The first and the newest typed message. A page can forge one in a result, so that one displaces no other."""
        outside_results = [at for at in self.typed if not self.traits[at].typed_in_result]
        return {*outside_results[:1], *outside_results[-1:], *self.typed[-1:]}

    def _replaced(self, at: int) -> set[str]:
        """The subjects of this message on which a later one has a block."""
        return {subject for subject in self.traits[at].subjects if self.survey.standing[subject] != at}

    def _first_reply(self, seeded: int) -> int:
        at = -1
        for _ in range(seeded + 1):
            if (at := self._history.roles.find(Role.ASSISTANT, at + 1, self.start)) < 0:
                return self.start
            # A client may move its examples. A reply to the user that a program answers is none of them.
            if self.typed and self.typed[0] < at < self.start - 1 and self.traits[at + 1].kinds == {Kind.PROGRAM}:
                break
        return at

    def _quote_first_request(self, first_reply: int) -> None:
        history = self._history
        for at in history.backwards(Role.ASSISTANT, first_reply):
            self.quotes[at] = [Quote(at, "assistant_message", history[at].text)]
        for at in history.backwards(Role.USER, first_reply):
            self.quotes[at] = quotes_of(history, at, self._replaced(at))

    def _quote_standing_and_requests(self, first_reply: int, requests: set[int]) -> None:
        first_standing = (at for at in range(self._history.head, first_reply) if self.traits[at].subjects)
        for at in {*first_standing, *self.survey.standing.values(), *requests}:
            if at < self.start and at not in self.quotes:
                standing = standing_in(self._history, at, self._replaced(at)) if self.traits[at].subjects else []
                typed = typed_in(self._history, at) if at in requests else []
                self.quotes[at] = standing + typed

    def _quote_pins(self, allowance: int) -> None:
        """The newest that fit."""
        left = allowance
        for at in reversed(self.typed):
            if at >= self.start or not self.traits[at].has_pins or self.has_typed(at):
                continue
            quotes = [quote.clipped(self._cutter, allowance) for quote in pins_in(typed_in(self._history, at))]
            left -= size_of(quotes, self._cutter.meter)
            if left < 0:
                return
            self.pinned[at] = quotes

    def _keep_system_messages(self, first_reply: int, room: int) -> None:
        history = self._history
        left = percent(room, LATER_SYSTEM_MESSAGES)
        seen = set[int]()
        for at in history.backwards(Role.SYSTEM, len(self.traits), history.head):
            traits = self.traits[at]
            is_newest = traits.beginning not in seen
            seen.add(traits.beginning)
            # What the user typed, and what is left of a message with a replaced block, are quoted.
            if at >= self.start or traits.changes_tools or traits.typed or self._replaced(at):
                continue
            if history[at].lapses and not traits.subjects:
                continue
            must_stay = at < first_reply or bool(traits.subjects)
            if is_newest and not must_stay:
                left -= self._cutter.meter.message(history, at)
            if must_stay or (is_newest and left >= 0):
                self.after.append(at)
            elif traits.has_pins:
                self.quotes[at] = pins_in([Quote(at, "system_message", history[at].text)])
            elif is_newest:
                self.demoted.append(at)

    def _keep_exchanges(self) -> None:
        """A provider gives these force by their form, so they cannot be quoted."""
        unusual = {at: self.traits[at] for at in self.survey.unusual if at < self.start}
        lasting = {at for at, one in unusual.items() if one.changes_tools and at >= self._history.head}
        if any(one.running for one in unusual.values()):
            lasting.update(self._still_running())
        compactions = [at for at, one in unusual.items() if one.compaction]
        self.before = self._exchange(compactions[-1]) if compactions else []
        self.after = sorted(
            {*self.after, *(one for at in lasting for one in self._exchange(at))}.difference(self.before)
        )
        for at in (*self.before, *self.after):
            self.quotes.pop(at, None)
            self.pinned.pop(at, None)

    def _still_running(self) -> list[int]:
        """Where the newest calls began that have no result before the tail."""
        running: dict[str, int] = {}
        for at, one in enumerate(self.traits[: self.start]):
            for call_id in one.ended:
                running.pop(call_id, None)
            for call_id in one.running:
                running.setdefault(call_id, at)
        return sorted(running.values())[-_MOST_RUNNING:]

    def _exchange(self, index: int) -> list[int]:
        """A message, with the calls and results that it cannot be parted from."""
        history, traits = self._history, self.traits
        reply = history.unbroken_before(index + 1) if history.is_reply(index) or traits[index].has_results else None
        if reply is None:
            return [index]
        stop = reply.stop
        while stop < self.start and (traits[stop].has_results or history.waits_at(stop)):
            stop += 1
        whole = [at for at in range(reply.start, stop) if history.roles[at] != Role.ASIDE]
        called = {call.id for at in whole for call in history[at].calls}
        # A late result among them needs its own call, from an earlier reply.
        for call_id in sorted({result.call_id for at in whole for result in history[at].results} - called):
            began = next((at for at in range(reply.start) if call_id in traits[at].running), None)
            whole += [] if began is None else self._exchange(began)
        return sorted(set(whole))
