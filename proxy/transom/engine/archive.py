"""The archive as requests use it: what each one adds, and what it may read."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from transom.config import schema
from transom.engine.background import HEAVY_TOKENS, maybe_in_thread
from transom.engine.caller import Caller
from transom.engine.memories import Memories, Memory
from transom.engine.recognise import Recognised
from transom.engine.sender import end_user_of
from transom.history.archive import ArchivedLine, Extent, Quote, item_from
from transom.history.archiving import Plan, Taken, fresh_plan, notes_of, plan_after, take_reply, take_request
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import is_side_request
from transom.history.match import Match, Proof
from transom.history.steps import Step, Window
from transom.history.whole import Whole
from transom.lru import Lru
from transom.search.memory import Found, remembered
from transom.store.archive import Addition, Head, read_line
from transom.store.queries import salted
from transom.store.store import Store
from transom.threads import in_thread
from transom.window.quoting import quote_tokens, quotes_in, step_with_marks, with_marks, without_marks
from transom.window.recall import Question
from transom.wire.request import Request

_BYTES_PER_MESSAGE = 200
"""A message counts as this much more than its text, for the structures that hold it in memory."""


@dataclass
class _Held:
    line: ArchivedLine
    whole: Whole = field(default_factory=Whole)


class Archive:
    """What the requests of one process share."""

    def __init__(self, store: Store, settings: schema.Store, line_bytes: int, memory_bytes: int) -> None:
        self.store = store
        self.memories = Memories(store, memory_bytes)
        self._remember = settings.remember
        self._line_bytes = line_bytes
        self._lines: Lru[str, _Held] = Lru(line_bytes)
        """Each conversation's newest line is here, if a request has had to read it."""

    def held(self) -> list[str]:
        return [*self._lines.snapshot(), *self.memories.held()]

    def drop(self, conversations: Iterable[str]) -> None:
        gone = set(conversations)
        for conversation in gone:
            self._lines.pop(conversation)
        self.memories.drop(gone)

    def memory_of(self, caller: Caller, end_user: str) -> str:
        """The name of a request's memory as the store has it, or nothing."""
        if self._remember == "off":
            return ""
        if caller.project:
            owner = ["project", caller.project]
        elif self._remember == "tenant":
            owner = ["tenant", caller.tenant]
        elif end_user:
            owner = ["user", caller.tenant, end_user]
        else:
            return ""
        return salted(self.store.tables.salt, json.dumps([*owner, caller.memory]))

    async def held_after(self, conversation: str, step: int) -> _Held | None:
        """None if a part of the line is lost, or if the store is down and this process does not have it."""
        held = self._lines.get(conversation)
        if held and held.line.step == step:
            return held
        await self.store.written()
        fetch = self.store.tables.database.fetch
        line = await self.store.attempt(partial(read_line, fetch, conversation, step, held.line if held else None))
        if line is None:
            return None
        return self._hold(conversation, _Held(line, held.whole if held else Whole()))

    def advance(self, addition: Addition) -> None:
        """Spares the next request a query."""
        held = self._lines.get(addition.conversation)
        if held and addition.changes and held.line.step == addition.base:
            line = held.line.after(addition.step, [addition.changes]).with_texts(addition.texts.items())
            self._hold(addition.conversation, _Held(line, held.whole))

    def _hold(self, conversation: str, held: _Held) -> _Held:
        size = held.line.text_bytes + 2 * _BYTES_PER_MESSAGE * len(held.line.messages)
        # A line that is larger than the cache has it alone, or it would be read again for every request.
        self._lines.put(conversation, held, min(size, self._line_bytes))
        return held


class Archivist:
    """One request's use of the archive."""

    def __init__(self, archive: Archive, request: Request, caller: Caller, recognised: Recognised) -> None:
        self._archive = archive
        self._request = request
        self._history = history = request.history
        self._recognised = recognised
        self._conversation = recognised.conversation
        sender = recognised.sender
        self._session = sender.session if sender.session_is_random else 0
        self._is_side = bool(caller.parent_session or caller.sub_agent) or is_side_request(history)
        self._memory = archive.memory_of(caller, end_user_of(request) if sender.names_end_user else "")
        self._plan = self._planned()
        self._taken: Taken | None = None
        self._line: tuple[ArchivedLine, Whole] | None = None
        self._opened: Memory | None = None

    @property
    def has_more(self) -> bool:
        """The line has text that the client no longer sends."""
        return self._plan.extent is Extent.MORE

    @property
    def reads_memory(self) -> bool:
        return bool(self._memory) and not self._is_side

    async def with_quoted_text(self, window: Window) -> Window:
        """Fetches the archived messages that a stored window quotes, as far as they may still be shown."""
        if not (quotes := quotes_in(window)):
            return window
        lenders = {quote.conversation for quote in quotes}
        lines: dict[str, ArchivedLine] = {}
        if "" in lenders and (own := await self._own_line()):
            lines[""] = own[0]
        # A side request keeps what its window already shows, since it may count on the prompt cache.
        if self._memory and lenders - {""}:
            memory = await self._archive.memories.open(self._memory, self._conversation, self._session, lenders)
            lines |= memory.lines if memory else {}
        self._fetch(quotes, lines)
        return without_marks(window, self._history.quoted)

    async def whole(self) -> History | None:
        """All of the line's messages, if the request lacks some and the archive can be read."""
        own = await self._own_line() if self.has_more else None
        return own[1].history(own[0], self._history) if own else None

    async def memory(self) -> Memory | None:
        """None if the request has no other conversations to read."""
        if self.reads_memory and self._opened is None:
            self._opened = await self._archive.memories.open(self._memory, self._conversation, self._session)
        return self._opened if self._opened and self._opened.lines else None

    async def recall_from_memory(
        self, asked: Question, window: Window, most_tokens: int, count: Callable[[str], int]
    ) -> tuple[Quote, ...]:
        if most_tokens <= 0 or (memory := await self.memory()) is None:
            return ()
        history = self._history
        before = sorted(history.roles.rfind(role, 0, asked.at) for role in (Role.USER, Role.ASSISTANT))
        items = [remembered(history[at]) for at in before if at >= 0]
        exchange = [*((item.transcript(), item.role) for item in items), (asked.text, Role.USER)]
        shown = [quote for turn in window.turns if turn.recall for quote in turn.recall.quotes]

        def tokens_of(one: Found) -> int:
            return quote_tokens(count, one.quote, one.item)

        found = await in_thread(memory.recall, exchange, shown, most_tokens, tokens_of)
        history.quoted.update((one.quote.source, one.item) for one in found)
        return tuple(one.quote for one in found)

    async def record(self, step: Step, window: Window, reply: Sequence[Item]) -> tuple[Step, Window, Addition]:
        """The step and the window after it as they are stored, and what the step writes to the archive."""
        plan, history = self._plan, self._history
        step = replace(step, archive=plan.extent)
        if self._memory:
            self._fetch(quotes_in(window), self._opened.lines if self._opened else {})
            step, window = step_with_marks(step, history.quoted), with_marks(window, history.quoted)
        notes = notes_of(window)
        has_other_notes = notes != notes_of(self._recognised.window if plan.base else None)
        changes, texts = take_reply(await self._request_taken(), history, reply, notes if has_other_notes else None)
        head = None
        if not self._is_side:
            size = sum(map(len, texts.values())) + _BYTES_PER_MESSAGE * len(texts)
            has_gone_on = Role.ASSISTANT in history.roles
            claim = 2 * has_gone_on + bool(self._request.params.tool_names)
            head = Head(self._conversation, step.id, self._memory, self._session, claim, size)
        addition = Addition(self._conversation, step.id, plan.base, changes, texts, head, plan.drops_text)
        self._archive.advance(addition)
        return step, window, addition

    def _fetch(self, quotes: Iterable[Quote], lines: Mapping[str, ArchivedLine]) -> None:
        quoted = self._history.quoted
        for quote in quotes:
            line = lines.get(quote.conversation)
            if line and quote.source not in quoted and line.find(quote.id, quote.key):
                item = item_from(line.texts[quote.key])
                quoted[quote.source] = remembered(item) if quote.conversation else item

    def _planned(self) -> Plan:
        match = self._recognised.match
        if match is None or not match.step.archive:
            return fresh_plan(self._history)
        plan = plan_after(match, self._recognised.compacted)
        return fresh_plan(self._history) if plan.extent is Extent.MORE and self._may_be_another(match) else plan

    def _may_be_another(self, match: Match) -> bool:
        """Whether another person could have made this request from a copy of a part of the chat."""
        line, sender = match.step.lineage, self._recognised.sender
        if line.tenant not in (0, sender.tenant) and not sender.session_is_random:
            return True
        has_other_system = match.proof in (Proof.CALL_ID, Proof.REPLIES) and line.system != sender.system
        return has_other_system and not (sender.names_end_user or self._memory)

    async def _request_taken(self) -> Taken:
        if self._taken is None:
            history, plan = self._history, self._plan
            is_heavy = sum(history.weight(at, at + 1) for at in plan.positions) > HEAVY_TOKENS
            self._taken = await maybe_in_thread(is_heavy, partial(take_request, plan, history))
        return self._taken

    async def _own_line(self) -> tuple[ArchivedLine, Whole] | None:
        """The line with this request's messages. If a part of it is lost for good, the archive begins again."""
        if self._line is None and self._plan.base:
            if held := await self._archive.held_after(self._conversation, self._plan.base):
                changes, texts = await self._request_taken()
                self._line = held.line.after(0, [changes]).with_texts(texts.items()), held.whole
            elif not self._archive.store.failure:
                self._plan = fresh_plan(self._history)
                self._taken = None
        return self._line


def left_archive(step: Step) -> Addition:
    """Without the archive, edits are no longer followed, so the conversation has to leave its memory."""
    return Addition(step.conversation, step.id, 0, None, {}, Head(step.conversation, step.id, "", 0, 0, 0))
