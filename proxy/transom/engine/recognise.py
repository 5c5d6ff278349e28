"""Finding the step that a request continues."""

import logging
import secrets
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from transom.engine.caller import Caller
from transom.history.canonical import digest
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.lineage import LONGEST_SEEDED, TELLING_LENGTH, Lineage
from transom.history.proofs import MAX_REPLIES_SEARCHED, Keys, Match, Proof, Sender, choose, keys_at, trace
from transom.history.steps import Step, Window
from transom.store.store import Store
from transom.store.tables import STEPS_PER_KEY
from transom.wire.request import Request

log = logging.getLogger("transom")

# The newest reply nearly always decides. Each further batch is a pause in which other requests are served.
_BATCHES = (1, 3, 8, 20, *[56] * ((MAX_REPLIES_SEARCHED - 32) // 56))
_AMONG_SEEDED = 3
_TRIMMED = (
    "The client of conversation %s has dropped its oldest messages, which can no longer be searched. "
    "Have it send its whole history."
)


class Recognised(NamedTuple):
    sender: Sender
    conversation: str
    match: Match | None = None
    window: Window | None = None
    twin: Match | None = None
    """A step whose replies fit but prove nothing yet. They count toward the length that will."""
    provisional: int | None = None

    def trace(self, history: History, reply: Sequence[Item]) -> tuple[Lineage, list[int]]:
        """The lineage of the step for this reply, and the keys under which it is found."""
        match, twin = self.match, self.twin
        line = twin if twin and (match is None or twin.length > match.length) else match
        parent, echoes = (line.step.lineage, line.echoes) if line else (None, None)
        return trace(self.sender, history, reply, parent, echoes, self.provisional)


class _Line(NamedTuple):
    match: Match
    window: Window


async def recognise(store: Store, request: Request, caller: Caller, continues: int) -> Recognised:
    """`continues` is the step that a `previous_response_id` names."""
    history, params = request.history, request.params
    session = digest(caller.session) if caller.session else 0
    system = digest(params.system.strip(), history.head_digest)
    keyless = digest(params.user, session) if session and caller.key_may_rotate else 0
    sender = Sender(digest(caller.tenant, params.user), session, system, continues, keyless)
    if (newest := history.roles.rfind(Role.ASSISTANT)) < 0:
        return Recognised(sender, secrets.token_hex(8))
    if not store.shared and (line := await _from_memory(store, sender, history, newest)):
        return Recognised(sender, line.match.step.conversation, *line)

    search = _Search(store, sender, history)
    line = await search.run()
    if line and not line.match.step.lineage.tenant and newest >= line.match.echo.stop:
        line = await search.after_unlisted(line.match.step, newest) or line
    if line is None:
        return Recognised(sender, secrets.token_hex(8), twin=search.twin, provisional=0 if search.blind else None)
    step = line.match.step
    if line.match.trimmed and not step.lineage.trimmed:
        log.warning(_TRIMMED, step.conversation)
    provisional = step.id if step.lineage.provisional is None else step.lineage.provisional
    return Recognised(sender, step.conversation, *line, search.twin, provisional if search.blind else None)


async def _from_memory(store: Store, sender: Sender, history: History, index: int) -> _Line | None:
    keys = keys_at(sender, history, index)
    match = choose(sender, history, index, keys, store.remembered((keys.same, *keys.calls))).match
    if match is None or match.trimmed:
        return None
    old = match.step.lineage
    is_plain = match.proof is Proof.CALL_ID or (match.exact and old.session == sender.session)
    if not is_plain or old.provisional is not None or not (window := await store.window_after(match.step)):
        return None
    # The store may know a rival for a weak proof, which matters only if there is something to inherit.
    return _Line(match, window) if match.distinct or not (window.turns or window.opening or window.notes) else None


class _Search:
    """Goes back through a history's replies until one is proved."""

    def __init__(self, store: Store, sender: Sender, history: History) -> None:
        self._store, self._sender, self._history = store, sender, history
        self.twin: Match | None = None
        self.blind = False
        """The store failed, so only memory was searched."""

    async def run(self) -> _Line | None:
        store, history = self._store, self._history
        replies, best = history.backwards(Role.ASSISTANT, len(history)), None
        for batches, number in enumerate(_BATCHES, 1):
            batch = {index: keys_at(self._sender, history, index) for index in islice(replies, number)}
            if not batch:
                break
            found = await store.find([key for keys in batch.values() for key in keys.all()])
            self.blind |= bool(store.failure)
            for index, keys in batch.items() if found else ():
                for line in await self._lines_at(index, keys, found):
                    if self._has_later_rival(line.match):
                        continue
                    best = line if best is None or _outranks(line.match, best.match) else best
                    if self._is_final(line.match):
                        return best
            if best and batches >= _AMONG_SEEDED and not self._is_provisional(best.match.step):
                break
        return best

    async def after_unlisted(self, step: Step, index: int) -> _Line | None:
        """The first release stored no key for a reply alone. After an edit, its conversation is searched instead."""
        store, history = self._store, self._history
        later = await store.attempt(lambda: store.tables.steps(step.conversation, step.id)) or []
        keys = keys_at(self._sender, history, index)
        same = [
            one for one in later if history.digest_of(history.echo_around(index, one.lineage.span)) == one.lineage.echo
        ]
        return next(iter(await self._lines_at(index, keys, {keys.reply: same})), None)

    async def _lines_at(self, index: int, keys: Keys, found: dict[int, list[Step]]) -> list[_Line]:
        """Provisional steps are weighed apart, so that they cannot be the rivals of the line that they stood in for."""
        others = found.get(keys.reply, [])
        crowded = len(others) >= STEPS_PER_KEY and len({step.conversation for step in others}) > 1
        here, lines = {key: found[key] for key in keys.all() if key in found}, []
        for provisional in (True, False):
            steps = {key: [one for one in here[key] if self._is_provisional(one) is provisional] for key in here}
            match, twin = choose(self._sender, self._history, index, keys, steps, not (crowded or self.blind))
            if twin and (self.twin is None or twin.length > self.twin.length):
                self.twin = twin
            if match and (window := await self._store.window_after(match.step)):
                lines.append(_Line(match, window))
            self.blind |= bool(self._store.failure)
        return lines

    def _has_later_rival(self, match: Match) -> bool:
        """Another conversation gave a later reply of this history, so an earlier likeness to this one is chance."""
        twin = self.twin
        if twin is None or match.proof not in (Proof.HISTORY, Proof.REPLIES) or twin.length < TELLING_LENGTH:
            return False
        return twin.echo.start > match.echo.start and twin.step.conversation != match.step.conversation

    def _is_provisional(self, step: Step) -> bool:
        return step.lineage.provisional is not None and not self.blind

    def _is_final(self, match: Match) -> bool:
        return not (self._is_provisional(match.step) or _may_be_seeded(match))


def _may_be_seeded(match: Match) -> bool:
    """A client's own "Ok." may stand after the real reply, and read as one that the model once gave."""
    is_short = match.step.lineage.length <= LONGEST_SEEDED
    return is_short and not match.exact and match.proof in (Proof.REPLIES, Proof.SESSION)


def _outranks(earlier: Match, later: Match) -> bool:
    """Whether the step of an earlier reply is the one to continue after all."""
    step, other = earlier.step, later.step
    if (taken := other.lineage.provisional) is not None and step.lineage.provisional is None:
        return step.conversation != other.conversation or step.id > taken
    return step.conversation == other.conversation and step.id > other.id and not _may_be_seeded(earlier)
