"""Finding the step that a request continues. `history/proofs.py` has the rules, and this module asks the store."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from transom.engine.background import HEAVY_TOKENS, maybe_in_thread
from transom.engine.caller import Caller
from transom.engine.sender import senders_of
from transom.history.compaction import after_compaction, compacted_step, summary_of
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.keys import Keys, Sender, keys_at, session_key
from transom.history.lineage import Lineage
from transom.history.match import Match, Proof, compare, is_exact
from transom.history.numbering import Numbered, lineage_of, number_new, number_next
from transom.history.older_steps import match_without_outline
from transom.history.outline import Outline
from transom.history.proofs import best_of, is_strong, proof_of
from transom.history.steps import Step, Window
from transom.store.store import Store
from transom.wire.request import Request

log = logging.getLogger("transom")

# The newest reply nearly always decides. Each further batch of replies is one query, and 256 are tried in all.
_BATCHES = (1, 8, 23, 56, 56, 56, 56)
# A diff takes time in proportion to the history, so one request makes only this many.
_MOST_DIFFS = 48
_MANY_MESSAGES = 10_000
_REPLIES_BEHIND_A_DOUBTFUL_ECHO = 8
_TRIMMED = (
    "The client of conversation %s has dropped its oldest messages, which can no longer be searched. "
    "Have it send its whole history."
)


class Recognised(NamedTuple):
    sender: Sender
    conversation: str
    numbered: Numbered
    """This request's own outline."""
    match: Match | None = None
    window: Window | None = None
    """The window after the matched step, as it is stored."""
    provisional: int | None = None

    @property
    def compacted(self) -> bool:
        """The client has just replaced messages with a summary."""
        match = self.match
        return bool(match and match.diff.gone and self.numbered.past.summary != match.step.lineage.past.summary)

    def lineage(self, history: History, reply: Sequence[Item]) -> tuple[Lineage, list[int]]:
        """The lineage of the step that records this reply, and the keys under which it is stored."""
        depth = self.match.step.lineage.depth + 1 if self.match else 1
        return lineage_of(self.sender, history, reply, self.numbered.past, depth, self.provisional)


class _Continued(NamedTuple):
    match: Match
    window: Window


async def recognise(store: Store, request: Request, caller: Caller, previous_step: int) -> Recognised:
    """Also gives the history's messages their ids. `previous_step` is the one that a `previous_response_id` names."""
    history = request.history
    sender, former_sender = senders_of(request, caller, previous_step)
    search = _Search(store, sender, history)
    found = await search.in_memory() or await search.in_store()
    if found is None and former_sender:
        found = await _Search(store, former_sender, history, only_older_steps=True).in_store()

    summary = 0
    if not (found and found.match.exact and found.match.step.lineage.has_outline):
        summary = summary_of(history)
    if summary and sender.session_is_random and not (found and any(found.match.shared_user_messages())):
        found = await search.before_compaction(summary) or found

    match = found.match if found else None
    number = partial(number_next, sender, match) if match else partial(number_new, history)
    is_heavy = history.weight(match.echo.stop if match else 0, len(history)) > HEAVY_TOKENS
    numbered = await maybe_in_thread(is_heavy, partial(number, search.near_miss))
    if summary:
        numbered = numbered._replace(past=replace(numbered.past, summary=summary))
    if numbered.past.renumbered:
        history.renumber(numbered.outline.ids, numbered.past.next_id)
    if found is None:
        return Recognised(sender, secrets.token_hex(8), numbered, provisional=0 if search.blind else None)

    step = found.match.step
    if numbered.past.trimmed and not step.lineage.past.trimmed:
        log.warning(_TRIMMED, step.conversation)
    taken = step.id if step.lineage.provisional is None else step.lineage.provisional
    return Recognised(sender, step.conversation, numbered, *found, taken if search.blind else None)


class _Search:
    """Goes back through a history's replies until one is proved."""

    def __init__(self, store: Store, sender: Sender, history: History, only_older_steps: bool = False) -> None:
        self._store = store
        self._sender = sender
        self._history = history
        self._only_older_steps = only_older_steps
        self._diffs_left = _MOST_DIFFS
        self._is_tied = False
        self._best: Match | None = None
        self.near_miss: Match | None = None
        """The step with the latest echo that the request resembles, but is not proved to continue."""
        self.blind = False
        """The store failed, so only memory was searched."""

    async def in_memory(self) -> _Continued | None:
        """Spares an ordinary request its query, where the store could hold no step that is more surely its own."""
        newest = self._history.roles.rfind(Role.ASSISTANT)
        if newest < 0 or self._store.shared:
            return None
        keys = keys_at(self._sender, self._history, newest)
        remembered = self._store.remembered((keys.exact, *keys.sessions[:1], *keys.calls))
        steps = list({step.id: step for steps in remembered.values() for step in steps}.values())
        if len(steps) != 1 or steps[0].lineage.provisional is not None:
            return None
        if steps[0].lineage.session != self._sender.session:
            return None
        match = await self._judged(steps[0], newest, by_call_id=False)
        if match and (is_strong(match) or match.proof is Proof.CALL_ID) and not match.adds_replies():
            return await self._with_window(match)
        return None

    async def in_store(self) -> _Continued | None:
        best: _Continued | None = None
        replies_left = 0
        for batch in self._batches():
            found = await self._store.find([key for keys in batch.values() for key in keys.all()])
            self.blind |= bool(self._store.failure)
            for position, keys in batch.items():
                for one in await self._continued_at(position, keys, found):
                    if best is None or self._outranks(one.match, best.match):
                        best = one
                        replies_left = _REPLIES_BEHIND_A_DOUBTFUL_ECHO if self._is_doubtful(one.match) else 0
                        self._best = one.match
                if best is None and self._is_tied:
                    return None
                if best and not self._is_provisional(best.match.step) and replies_left <= 0:
                    return best
                replies_left -= 1
        return best

    async def before_compaction(self, summary: int) -> _Continued | None:
        key = session_key(self._sender)
        step = compacted_step((await self._store.find([key])).get(key, ()), summary)
        if step is None:
            return None
        outline = await self._store.outline_of(step)
        return await self._with_window(after_compaction(self._history, step, outline or Outline()))

    def _batches(self) -> Iterator[dict[int, Keys]]:
        replies = self._history.backwards(Role.ASSISTANT, len(self._history))
        for size in _BATCHES:
            if batch := {at: keys_at(self._sender, self._history, at) for at in islice(replies, size)}:
                yield batch

    async def _continued_at(self, position: int, keys: Keys, found: Mapping[int, list[Step]]) -> list[_Continued]:
        """Provisional steps are weighed apart, so that they cannot be the rivals of the line that they stood in for."""
        continued = []
        for provisional in (True, False):
            steps = {
                key: [step for step in found.get(key, ()) if self._is_provisional(step) is provisional]
                for key in keys.all()
            }
            proved = await self._proved_at(position, keys, steps)
            best = best_of(self._sender, proved) if proved else None
            if proved and best is None:
                self._is_tied = True
                self.near_miss = self.near_miss or proved[0]
            if best and (one := await self._with_window(best)):
                continued.append(one)
        return continued

    async def _proved_at(self, position: int, keys: Keys, found: Mapping[int, list[Step]]) -> list[Match]:
        """Many conversations may have had a reply such as "Done.", so those are compared only if they must be."""
        issuers = {step.id for key in keys.calls for step in found[key]}
        judged: dict[int, Match | None] = {}
        proved: list[Match] = []
        for group in ((keys.exact, *keys.sessions, *keys.calls), (keys.history, keys.reply), keys.without_ids):
            for step in (step for key in group for step in found[key]):
                if step.id not in judged:
                    judged[step.id] = await self._judged(step, position, step.id in issuers)
            proved = [match for match in judged.values() if match and match.proof is not Proof.UNKNOWN]
            if any(map(is_strong, proved)) and not self._sender.previous_step:
                break
        if not proved and self.near_miss is None:
            alike = [match for match in judged.values() if match and match.holds_half()]
            self.near_miss = max(alike, key=lambda match: match.diff.kept_count, default=None)
        return proved

    async def _judged(self, step: Step, position: int, by_call_id: bool) -> Match | None:
        history, sender = self._history, self._sender
        echo = history.echo_around(position, step.lineage.span)
        if self._only_older_steps and step.lineage.has_outline:
            return None
        if self._best and self._is_superseded(step, self._best.step):
            return None
        is_appended = is_exact(history, step, echo)
        if not is_appended:
            if not self._diffs_left:
                return None
            self._diffs_left -= 1
        outline = await self._store.outline_of(step)
        self.blind |= bool(self._store.failure)

        def judge() -> Match:
            if outline is None:
                return match_without_outline(sender, history, step, echo, by_call_id)
            match = compare(history, step, outline, echo)
            return match._replace(proof=proof_of(sender, match))

        is_long = not is_appended and len(history) > _MANY_MESSAGES
        return await maybe_in_thread(outline is None or is_long, judge)

    async def _with_window(self, match: Match) -> _Continued | None:
        window = await self._store.window_after(match.step)
        self.blind |= bool(self._store.failure)
        return _Continued(match, window) if window else None

    def _is_provisional(self, step: Step) -> bool:
        return step.lineage.provisional is not None and not self.blind

    def _is_superseded(self, step: Step, best: Step) -> bool:
        """An older step of the same conversation cannot be the better one, so it is not compared."""
        return step.conversation == best.conversation and step.id < best.id and not self._is_provisional(best)

    def _is_doubtful(self, match: Match) -> bool:
        """The echo may be the client's own "Ok.", or an answer from a cache that somebody else's chat has filled."""
        may_be_cached = match.proof is Proof.REPLIES and bool(match.lost_users()) and not self._sender.names_end_user
        return may_be_cached or match.adds_replies()

    def _outranks(self, earlier: Match, later: Match) -> bool:
        """Whether the step of an earlier reply is the one to continue after all."""
        if self._is_provisional(later.step):
            is_better_parent = earlier.step.id > (later.step.lineage.provisional or 0)
            is_other_line = earlier.step.conversation != later.step.conversation
            return not self._is_provisional(earlier.step) and (is_other_line or is_better_parent)
        if later.proof is Proof.REPLIES and later.lost_users() and is_strong(earlier):
            return earlier.step.conversation != later.step.conversation
        return earlier.diff.kept_count > later.diff.kept_count
