"""All that is found out about a managed request before its first upstream call."""

import time
from functools import partial

from msgspec import Struct

from transom.cost import Prices
from transom.engine.archive import Archivist
from transom.engine.background import HEAVY_TOKENS, maybe_in_thread
from transom.engine.caller import Caller
from transom.engine.indexes import Owner
from transom.engine.quiet import quiet_because
from transom.engine.recognise import Recognised, recognise
from transom.engine.sender import end_user_of
from transom.engine.services import Services
from transom.store.rows import Origin, SessionPart
from transom.upstream.backend import Target
from transom.upstream.discovery import Found
from transom.upstream.models import ModelFacts
from transom.upstream.table import bounds_output_too
from transom.window.counting import Meter
from transom.window.inputs import Inputs
from transom.window.state import WindowState
from transom.wire.render import own_tools
from transom.wire.request import Request


class Situation(Struct):
    services: Services
    request: Request
    target: Target
    caller: Caller
    known: ModelFacts
    found: Found | None
    """The model's context window, and where that figure came from."""
    prices: Prices
    recognised: Recognised
    conversation: str
    archivist: Archivist | None
    state: WindowState

    @property
    def is_crowded_out(self) -> bool:
        """The model's saved messages leave a window too little, and only the server can drop them."""
        return self.found is not None and self.state.inputs.saved_tokens > self.found.tokens // 2

    @property
    def index_owner(self) -> Owner:
        """A client that is never recognised begins a conversation with each request, and still needs only one index."""
        is_never_recognised = self.state.unseen and self.state.inputs.follows_unknown
        return self.recognised.sender.tenant if is_never_recognised else self.conversation

    def tokens_received(self) -> int:
        """An estimate of what the client sent. It rests on the upstream's count while the window holds all of that."""
        state, history = self.state, self.request.history
        counted = state.progress.sent - int((state.base - state.client_base) * state.gauge.scale)
        if counted > 0 and not (state.window.opening or state.window.cuts):
            return counted
        return int((state.client_base + history.weight(history.head, len(history))) * state.gauge.scale)

    def origin(self) -> Origin:
        caller, state, parent = self.caller, self.state, self.state.parent
        before = parent and parent.reading.baseline
        # Some clients change their system prompt on every request.
        new_system = state.inputs.system_changed and not (before and before.system_changed)
        part = SessionPart.WITH_TOOLS if state.params.tool_names else SessionPart.PLAIN
        return Origin(
            end_user_of(self.request) if self.recognised.sender.names_end_user else "",
            caller.parent_session or caller.session,
            SessionPart.SUB_AGENT if caller.parent_session or caller.sub_agent else part,
            self.known.listed_as,
            parent is not None and (parent.model != state.inputs.model or new_system),
            began=int(1000 * (time.time() - time.perf_counter() + caller.began)),
            new_session="" if parent and parent.lineage.session == self.recognised.sender.session else caller.session,
        )


async def situation_of(
    services: Services, request: Request, target: Target, caller: Caller, meter: Meter, continues: int
) -> Situation:
    """`continues` is the step that a `previous_response_id` names."""
    history, params, route = request.history, request.params, target.route
    loading = request.api.loading(request)
    known = services.models.facts(caller.tenant, target, loading)
    found = await services.models.window(known, target, caller.headers, loading)
    prices = await services.models.prices(known, request)
    recognised = await recognise(services.store, request, caller, continues)
    match, window = recognised.match, recognised.window
    reply = history.reply_before(len(history)) if match is None or match.echo.stop < len(history) - 1 else None
    archive = services.archive
    follows_unknown = reply is not None and history.chain[reply.start] in known.unknown
    # A client that is never recognised would have its whole history stored again with every request.
    may_archive = match or not follows_unknown
    archivist = Archivist(archive, request, caller, recognised) if archive and may_archive else None
    if archivist and window:
        window = await archivist.with_quoted_text(window)
    inputs = Inputs(
        history=history,
        outline=recognised.numbered.outline,
        params=params,
        budget=route.settings,
        meter=meter,
        model=route.model,
        context_window=found.tokens if found else None,
        tools_json=partial(own_tools, request.api),
        api=request.api.name,
        session=recognised.sender.session,
        agent=caller.agent,
        window_is_guessed=found is None or found.guessed,
        output_shares=bounds_output_too(found, route.model),
        price_tier=found.price_tier if found else None,
        quiet_because=quiet_because(target, known, caller),
        server_system=known.found.system if known.found and known.found.server else None,
        saved_tokens=known.found.saved_tokens if known.found else 0,
        rollover_wanted=caller.command == "rollover",
        system_changed=match is not None and match.step.lineage.system != recognised.sender.system,
        compacted=recognised.compacted,
        archive_has_more=archivist is not None and archivist.has_more,
        reads_memory=archivist is not None and archivist.reads_memory,
        follows_unknown=follows_unknown,
        known_quirks=services.models.quirks(known, request),
    )
    counted = match.echo.stop if match and match.exact else 0
    heavy = history.weight(counted, len(history)) > HEAVY_TOKENS
    state = await maybe_in_thread(heavy, partial(WindowState, inputs, match, window))
    conversation = recognised.conversation
    return Situation(
        services, request, target, caller, known, found, prices, recognised, conversation, archivist, state
    )
