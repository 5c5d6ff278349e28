"""The routes by which a tenant deletes its own conversations. They never go upstream."""

import re
from urllib.parse import parse_qsl

from starlette.types import Scope

from transom.errors import Problem, invalid
from transom.store.database import StoreFailure
from transom.store.forgetting import Selection
from transom.store.store import Store
from transom.wire.codec import Json

PREFIX = "/v1/transom/"

_ROUTE = re.compile(r"/v1/transom/conversations(?:/([^/]+))?")
_WHOLE_ID = re.compile("[0-9a-f]{16}")
_USAGE = "DELETE /v1/transom/conversations/ID, or /v1/transom/conversations with either ?user=NAME or ?all=true."


async def delete_own(store: Store, scope: Scope, tenant: str, has_own_key: bool) -> Json:
    """Without a key of its own, a caller shares its tenant with anyone, and only a whole id shows what is its own."""
    route = _ROUTE.fullmatch(scope["path"])
    if route is None or scope["method"] != "DELETE":
        raise Problem(405 if route else 404, "no_such_route", f"Transom has no such route. Use {_USAGE}")
    selection = _selection(route[1], scope["query_string"], tenant)
    if not (selection.conversation or has_own_key):
        message = "Anyone can be this tenant, so it may delete only by a conversation's id. Use `transom forget`."
        raise Problem(403, "key_needed", message)
    try:
        deleted = await store.forget(selection, scrub_now=False)
    except StoreFailure:
        raise Problem(503, "store_failing", "The store has failed, and not all may be deleted. Ask again.") from None
    if selection.conversation and not deleted:
        raise Problem(404, "no_such_conversation", "This key has no such conversation. It may have expired.")
    return {"deleted": deleted}


def _selection(conversation: str | None, query: bytes, tenant: str) -> Selection:
    if conversation and not _WHOLE_ID.fullmatch(conversation):
        raise invalid("Give the conversation's whole id, as in the header x-transom-conversation.")
    match parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        case [("user", user)] if user:
            return Selection(conversation, user, tenant)
        case [] if conversation:
            return Selection(conversation, tenant=tenant)
        case [("all", "true")] if not conversation:
            return Selection(tenant=tenant)
    raise invalid(f"The request does not say what to delete. Use {_USAGE}")
