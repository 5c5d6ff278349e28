"""Which step a request continues. The store finds candidates by keys; the rules here choose among them."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import islice, pairwise
from typing import NamedTuple

from transom.history.canonical import digest, extend, measure
from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.lineage import TELLING_LENGTH, Echoes, Lineage, find_echoes, first_digest, length_of, listing, pack
from transom.history.steps import Step

MAX_REPLIES_SEARCHED = 256
_LONG_RUN = re.compile("[A-Za-z0-9]{16,}")
_STRETCH = re.compile("[a-z]+|[A-Z]+|[0-9]+")
_FEWEST_STRETCHES, _FEWEST_CHARACTERS = 4, 7
_MOST_IDS = 64
_REPLIES_WITHOUT_FRONT = 3
_DISTINCT_LENGTH = 4000
_MOST_ADOPTED = 64


class Proof(StrEnum):
    RESPONSE_ID = "response id"
    CALL_ID = "call id"
    REPLIES = "replies"
    SESSION = "session"
    HISTORY = "history"
    NEW = "new"
    """The history has no reply yet."""
    UNKNOWN = "unknown"
    """It has replies, and no proof holds."""


class Sender(NamedTuple):
    """Who is asking, as digests. `session` is 0 without a session header."""

    tenant: int
    session: int
    system: int
    step: int = 0
    """The step that a `previous_response_id` names."""
    keyless: int = 0
    """Its user and its session without its key, if that may rotate."""


class Keys(NamedTuple):
    same: int
    """The history and the system prompt, so that no number of twins can crowd a step out."""
    history: int
    reply: int
    sessions: tuple[int, ...]
    """A step is stored under the first. The second finds those that were stored while keys could not rotate."""
    calls: tuple[int, ...]

    def all(self) -> list[int]:
        return [self.same, self.history, self.reply, *self.sessions, *self.calls]

    def stored(self) -> list[int]:
        return [self.same, self.history, self.reply, *self.sessions[:1], *self.calls]


class Match(NamedTuple):
    step: Step
    proof: Proof
    echo: range
    exact: bool
    """The history up to the reply is as it was, message for message."""
    distinct: bool
    """No other person's conversation could have given this proof."""
    echoes: Echoes | None = None
    """Where the line's earlier replies stand now. An exact match needs none."""

    @property
    def trimmed(self) -> bool:
        return bool(self.echoes and self.echoes.trimmed)

    @property
    def length(self) -> int:
        """The characters of the line's replies that the history is known to hold."""
        return self.echoes.length if self.echoes else self.step.lineage.delivered


class Choice(NamedTuple):
    match: Match | None = None
    twin: Match | None = None
    """A step whose replies fit but prove nothing yet. They count toward the length that will."""


def keys_at(sender: Sender, history: History, index: int) -> Keys:
    item = history[index]
    ids = [(item.id, "")] if item.is_reference else [(call.id, call.name) for call in item.calls]
    return _keys(sender, history.chain[index + 1], history.digests[index], ids)


def is_random(call_id: str, tool: str) -> bool:
    """Whether enough of an id is left to chance. A tool's name, a counter and a time are not."""
    rest = call_id.replace(tool, " ") if tool else call_id
    for run in _LONG_RUN.findall(rest.replace("-", "")):
        if len(set(run)) >= _FEWEST_CHARACTERS and len(_STRETCH.findall(run)) >= _FEWEST_STRETCHES:
            return True
    return False


def trace(
    sender: Sender,
    history: History,
    reply: Sequence[Item],
    parent: Lineage | None,
    echoes: Echoes | None = None,
    provisional: int | None = None,
) -> tuple[Lineage, list[int]]:
    """The lineage of a new step, and the keys under which it is found. Without `echoes`, nothing was edited."""
    chain, echo, last, span, ids = history.chain[-1], 0, 0, 0, []
    for item in reply:
        if item.role == Role.ASSISTANT:
            last = measure(item)[0]
            chain, echo, span = extend(chain, last), extend(echo, last), span + 1
            ids += [(item.id, ""), *[(call.id, call.name) for call in item.calls]]
    length = length_of(reply)
    listed, origin, origin_at = _line_after(parent, history, echoes) if parent else (b"", last, len(history))
    lineage = Lineage(
        at=len(history),
        span=span,
        echo=echo,
        history=chain,
        system=sender.system,
        head=history.head_digest,
        session=sender.session,
        first=first_digest(history),
        recent=(),
        depth=parent.depth + 1 if parent else 1,
        delivered=length + (echoes.length if echoes else parent.delivered if parent else 0),
        tenant=sender.tenant,
        first_user=_first_user(history),
        length=length,
        listed=listed,
        origin=origin,
        origin_at=origin_at,
        trimmed=bool((parent and parent.trimmed) or (echoes and echoes.trimmed)),
        provisional=provisional,
    )
    return lineage, _keys(sender, chain, last, ids).stored() if span else []


def choose(
    sender: Sender, history: History, index: int, keys: Keys, found: Mapping[int, list[Step]], complete: bool = True
) -> Choice:
    """The step that gave the assistant message at `index`, if one is proved to have.

    Unless `found` is `complete`, a twin of this request may have been left out of it.
    """
    steps = {step.id: step for key in keys.all() for step in found.get(key, ())}
    issuers = {found[key][0].id for key in keys.calls if len(found.get(key, ())) == 1}
    plain = [
        _match(history, index, step, proof)
        for step in steps.values()
        if (proof := _plain_proof(sender, history, index, step, step.id in issuers))
    ]
    if len(plain) == 1:
        return Choice(plain[0])
    if plain:
        ranks = [_plain_rank(sender, match) for match in plain]
        best = [match for match, rank in zip(plain, ranks, strict=True) if rank == max(ranks)]
        newest = max(best, key=lambda match: match.step.id)
        return Choice(newest) if all(_interchangeable(newest, match) for match in best) else Choice(twin=newest)
    matches = (_by_replies(sender, history, index, step, complete) for step in steps.values())
    return _among_edited(sender, history, [match for match in matches if match])


def _keys(sender: Sender, chain: int, last: int, ids: list[tuple[str, str]]) -> Keys:
    tenant = sender.tenant
    calls = sorted({call_id for call_id, tool in ids if call_id and is_random(call_id, tool)})
    sessions: tuple[int, ...] = (digest(tenant, sender.session, last),) if sender.session else ()
    return Keys(
        digest(tenant, "same", sender.system, chain),
        digest(tenant, chain),
        digest(tenant, "reply", last),
        (digest(sender.keyless, "keyless", last), *sessions) if sender.keyless else sessions,
        tuple([digest(tenant, call_id) for call_id in calls[:_MOST_IDS]]),
    )


def _line_after(old: Lineage, history: History, echoes: Echoes | None) -> tuple[bytes, int, int]:
    """The replies that a child of this step lists, and its origin with the place of that."""
    roles, echo = history.roles, echoes.echo if echoes else history.echo_from(old.at, old.span)
    at = roles.rfind(Role.ASSISTANT, 0, echo.stop)
    if not old.tenant:
        # The first release listed no replies, so the newest assistant messages are taken for them.
        indexes = [len(history), *islice(history.backwards(Role.ASSISTANT, at + 1), min(old.depth, _MOST_ADOPTED))]
        adopted = [listing(history, at, stop, length_of([history[at]])) for stop, at in pairwise(indexes)]
        first = roles.find(Role.ASSISTANT)
        return pack(adopted), history.digests[first], first
    newest = listing(history, at, len(history), old.length)
    if echoes is None:
        return pack([newest], old.listed), old.origin, old.origin_at
    replies, first_at = [newest, *(now for _, now in echoes.found)], echoes.origin_at
    if first_at is None:
        # What stands before the old origin's place may be seeded, and outlast every trimming.
        first_at = roles.find(Role.ASSISTANT, min(old.origin_at, replies[-1].at))
    return pack(replies), history.digests[first_at], first_at


def _match(history: History, index: int, step: Step, proof: Proof) -> Match:
    old = step.lineage
    echo = history.echo_around(index, old.span)
    exact = history.chain[echo.stop] == old.history and echo.start == old.at
    distinct = proof is not Proof.HISTORY or (old.depth >= _REPLIES_WITHOUT_FRONT and old.delivered >= _DISTINCT_LENGTH)
    return Match(step, proof, echo, exact, distinct, None if exact else find_echoes(old, history, echo))


def _plain_proof(sender: Sender, history: History, index: int, step: Step, issued: bool) -> Proof | None:
    """A proof that no edit of another conversation's history could rival."""
    old = step.lineage
    if _has_other_key(sender, old):
        return None
    same_history, same_system = history.chain[index + 1] == old.history, old.system == sender.system
    if same_history and step.id == sender.step:
        return Proof.RESPONSE_ID
    # A chat that has been shared with somebody else still has its call ids, and so has the end of one.
    if issued and (not _has_other_session(sender, old) or (same_system and _has_same_start(history, old))):
        return Proof.CALL_ID
    if same_history and same_system:
        return Proof.SESSION if _has_same_session(sender, old) else Proof.HISTORY
    return None


def _plain_rank(sender: Sender, match: Match) -> tuple[int, ...]:
    old = match.step.lineage
    by_id = match.proof is Proof.RESPONSE_ID, match.proof is Proof.CALL_ID
    return *by_id, old.session == sender.session, match.exact, old.depth if match.exact else 0


def _interchangeable(a: Match, b: Match) -> bool:
    """Whether two steps are retries of one request, or at least hide the same things."""
    one, other = a.step, b.step
    if a.distinct and one.conversation == other.conversation and one.lineage.history == other.lineage.history:
        return True
    if a.proof is Proof.SESSION and one.lineage.history == other.lineage.history:
        return True
    return (one.link, one.window, one.turn) == (other.link, other.window, other.turn)


def _by_replies(sender: Sender, history: History, index: int, step: Step, complete: bool) -> Match | None:
    """A step whose replies fit this history. Its proof is UNKNOWN if they are too few to tell."""
    old = step.lineage
    if _has_other_session(sender, old):
        return None
    match = _match(history, index, step, Proof.UNKNOWN)
    echoes, same_session = match.echoes, _has_same_session(sender, old)
    same_setting = same_session or old.system == sender.system
    if echoes is None or history.chain[match.echo.stop] == old.history:
        fits, telling = True, old.delivered >= TELLING_LENGTH and (complete or same_setting)
        if _has_other_key(sender, old) and old.system == sender.system:
            telling |= old.depth >= _REPLIES_WITHOUT_FRONT
    elif not old.tenant:
        # The first release kept only the digests of a few assistant messages before the reply.
        before = [*islice(history.backwards(Role.ASSISTANT, match.echo.start), len(old.recent))]
        fits = history.digest_of(match.echo) == old.echo and old.recent == tuple(
            history.digests[at] >> 32 for at in before
        )
        length = length_of(history[at] for at in (*before, *match.echo)) if fits else 0
        telling = same_setting and len(before) + 1 >= _REPLIES_WITHOUT_FRONT and length >= TELLING_LENGTH
    else:
        fits = echoes.gaps <= 1 and history.digest_of(match.echo) == old.echo
        from_the_first = echoes.origin_at is not None and echoes.gaps + echoes.lost <= 1
        without_front = same_setting and (True, True) in pairwise(echoes.agreeing)
        telling = echoes.length >= TELLING_LENGTH and ((from_the_first and (complete or same_setting)) or without_front)
    if fits and telling:
        return match._replace(proof=Proof.REPLIES)
    if same_session and _has_same_start(history, old) and not _has_other_key(sender, old):
        return match._replace(proof=Proof.SESSION)
    return match if fits else None


def _among_edited(sender: Sender, history: History, matches: list[Match]) -> Choice:
    """Several steps of one conversation are told apart by what they echo. Several conversations are not."""
    twin = max(matches, key=lambda match: match.length, default=None)
    proved = [match for match in matches if match.proof is not Proof.UNKNOWN]
    if not proved:
        return Choice(twin=twin)

    def closeness(match: Match) -> tuple[bool, ...]:
        old = match.step.lineage
        same = history.chain[match.echo.stop] == old.history and old.system == sender.system
        return not _has_other_key(sender, old), _has_same_session(sender, old), same

    # The sender's own step may be too young to prove anything. It is a rival even so, unless only its last reply fits.
    enough = min(_REPLIES_WITHOUT_FRONT, *map(_replies_found, proved))
    rivals = [match for match in matches if match.proof is not Proof.UNKNOWN or _replies_found(match) >= enough]
    closest = max(map(closeness, rivals))
    rivals = [match for match in rivals if closeness(match) == closest]
    proved = [match for match in rivals if match.proof is not Proof.UNKNOWN]
    if not proved or len({match.step.conversation for match in rivals}) > 1:
        return Choice(twin=twin)
    return Choice(max(proved, key=_likeness))


def _replies_found(match: Match) -> int:
    return len(match.echoes.found) + 1 if match.echoes else max(match.step.lineage.depth, _REPLIES_WITHOUT_FRONT)


def _likeness(match: Match) -> tuple[int, ...]:
    agreeing = sum(match.echoes.agreeing) if match.echoes else 0
    return match.exact, agreeing, _replies_found(match), match.step.lineage.at == match.echo.start, match.step.id


def _first_user(history: History) -> int:
    index = history.roles.find(Role.USER)
    return history.digests[index] if index >= 0 else 0


def _has_same_start(history: History, lineage: Lineage) -> bool:
    return lineage.first_user == _first_user(history) if lineage.tenant else lineage.first == first_digest(history)


def _has_other_key(sender: Sender, lineage: Lineage) -> bool:
    return lineage.tenant not in (0, sender.tenant)


def _has_same_session(sender: Sender, lineage: Lineage) -> bool:
    return lineage.session == sender.session != 0


def _has_other_session(sender: Sender, lineage: Lineage) -> bool:
    return bool(sender.session and lineage.session) and sender.session != lineage.session
