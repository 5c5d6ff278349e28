"""Who is asking, as the digests by which conversations are kept apart."""

from contextlib import suppress
from typing import Any

from transom.engine.caller import Caller, KnownBy
from transom.errors import Problem
from transom.history.canonical import digest
from transom.history.clients import lasting_user
from transom.history.keys import Sender, is_random, system_digest
from transom.wire.codec import as_object, as_text
from transom.wire.request import Request


def end_user_of(request: Request) -> str:
    """The field of the request's own API counts first. Gateways also pass on the other APIs' fields."""
    name = request.params.user or _field(request, "safety_identifier") or _field(request, "user")
    name = as_text(name or as_object(_field(request, "metadata")).get("user_id"))
    return name and lasting_user(name)


def senders_of(request: Request, caller: Caller, previous_step: int) -> tuple[Sender, Sender | None]:
    """The second is the sender as older releases stored it, if that differs. They read fewer fields and headers."""
    user = end_user_of(request)
    session = (caller.session, caller.sub_agent) if caller.sub_agent else (caller.session,)
    sender = _sender(request, caller, previous_step, user, session)
    if user == request.params.user and not caller.sub_agent:
        return sender, None
    return sender, _sender(request, caller, previous_step, request.params.user, (caller.session,))


def _sender(request: Request, caller: Caller, previous_step: int, user: str, names: tuple[str, ...]) -> Sender:
    session = digest(*names) if caller.session else 0
    owner = (user, caller.memory) if caller.memory else (user,)
    may_rotate = session and caller.known_by is KnownBy.KEY
    return Sender(
        tenant=digest(caller.tenant, *owner),
        session=session,
        system=system_digest(request.params.system, request.history.head_digest),
        session_is_random=bool(session) and caller.session != caller.affinity and is_random(caller.session),
        names_end_user=bool(user),
        previous_step=previous_step,
        keyless=digest(*owner, session) if may_rotate else 0,
        cookies=tuple([digest(*owner, cookie) for cookie in caller.cookies]) if caller.cookies else (),
    )


def _field(request: Request, name: str) -> Any:
    """One that cannot be read is for the upstream to refuse."""
    if name in request.fields:
        with suppress(Problem):
            return request.value(name, Any)
    return None
