"""The keys under which a step is stored, so that a request which echoes its reply finds it. They prove nothing."""

import re
from collections.abc import Iterable

from msgspec import Struct

from transom.history.canonical import canonical_arguments, digest
from transom.history.history import History
from transom.history.items import Item

_LONG_RUN = re.compile("[A-Za-z0-9]{16,}")
_STRETCH = re.compile("[a-z]+|[A-Z]+|[0-9]+")
_FEWEST_STRETCHES = 4
_FEWEST_CHARACTERS = 7
_MOST_CALL_KEYS = 64


class Sender(Struct, frozen=True):
    """Who is asking, as digests."""

    tenant: int
    """The key together with the end user."""
    session: int
    """The session header together with the agent header, or 0."""
    system: int
    session_is_random: bool = False
    """Nobody else would choose the same session."""
    names_end_user: bool = False
    previous_step: int = 0
    """The step that a `previous_response_id` names."""
    keyless: int = 0
    """The end user and the session without the key, if the key may rotate."""
    cookies: tuple[int, ...] = ()
    """The end user with each random cookie, if the tenant is made from cookies. Any one of them may change."""


class Keys(Struct, frozen=True):
    exact: int
    """The history and the system prompt, so that no number of similar chats can crowd a step out."""
    history: int
    reply: int
    sessions: tuple[int, ...]
    """A step is stored under the first. The second finds those that were stored while keys could not rotate."""
    cookies: tuple[int, ...]
    calls: tuple[int, ...]
    without_ids: tuple[int, ...]
    """Within a session, a reply's calls are also found without their ids, which some clients shorten."""

    def all(self) -> list[int]:
        return [self.exact, self.history, self.reply, *self.sessions, *self.cookies, *self.calls, *self.without_ids]

    def stored(self, ends_in_random_call: bool) -> list[int]:
        """Such a call's id finds its step wherever the reply or the history would."""
        by_text = () if ends_in_random_call and len(self.calls) < _MOST_CALL_KEYS else (self.history, self.reply)
        return [self.exact, *by_text, *self.sessions[:1], *self.cookies, *self.calls, *self.without_ids]


def system_digest(field: str, head_digest: int) -> int:
    """A system prompt may stand in a field of the request, in its leading messages, or in both."""
    return digest(field.strip(), head_digest)


def keys_of(sender: Sender, history_digest: int, last: Item, last_digest: int, call_ids: Iterable[str]) -> Keys:
    """`history_digest` includes the reply, and `last` is the reply's last message."""
    tenant = sender.tenant
    sessions: tuple[int, ...] = ()
    without_ids: tuple[int, ...] = ()
    if sender.keyless:
        sessions += (digest(sender.keyless, "keyless", last_digest),)
    if sender.session:
        sessions += (digest(tenant, sender.session, last_digest),)
    if sender.session_is_random and last.calls:
        calls = [(call.name, canonical_arguments(call.arguments)) for call in last.calls]
        without_ids = (digest(tenant, sender.session, calls),)
    return Keys(
        exact_key(sender, history_digest),
        digest(tenant, history_digest),
        digest(tenant, "reply", last_digest),
        sessions,
        tuple([digest(cookie, last_digest) for cookie in sender.cookies]) if sender.cookies else (),
        tuple([digest(tenant, call_id) for call_id in sorted(set(call_ids))[:_MOST_CALL_KEYS]]),
        without_ids,
    )


def exact_key(sender: Sender, history_digest: int) -> int:
    return digest(sender.tenant, "same", sender.system, history_digest)


def keys_at(sender: Sender, history: History, position: int) -> Keys:
    """The keys of a step that may have given the assistant message at this position."""
    item = history[position]
    return keys_of(sender, history.chain[position + 1], item, history.digests[position], random_ids(item))


def session_key(sender: Sender, is_first_step: bool) -> int:
    """Every step of a random session is stored under this too, for a request that echoes nothing after a compaction.

    First steps have a key of their own, so that a client's many one-off requests cannot crowd out its conversation.
    """
    return digest(sender.tenant, "session", sender.session, is_first_step)


def random_ids(item: Item) -> list[str]:
    """The random ids of a message's calls. A reference to a stored reply has that reply's id in their place."""
    if item.is_reference:
        return [item.id] if is_random(item.id) else []
    return [call.id for call in item.calls if is_random(call.id, call.name)]


def is_random(value: str, tool: str = "") -> bool:
    """Whether enough of an id is left to chance. A tool's name, a counter and a time are not."""
    rest = value.replace(tool, " ") if tool else value
    for run in _LONG_RUN.findall(rest.replace("-", "")):
        if len(set(run)) >= _FEWEST_CHARACTERS and len(_STRETCH.findall(run)) >= _FEWEST_STRETCHES:
            return True
    return False
