"""`transom doctor`'s one exchange with a model, made as the server would make it."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import Literal, NamedTuple

from transom.config.routes import Route
from transom.config.schema import Config
from transom.engine.caller import Caller
from transom.engine.report import Report
from transom.engine.transom import Transom
from transom.history.steps import Quirk
from transom.upstream.backend import Headers, Target
from transom.window.fragments import is_openai_hosted
from transom.window.limits import limits_for
from transom.wire.apis import CHAT, MESSAGES, RESPONSES
from transom.wire.codec import as_object, as_text, encode, parse_object

KEY_FIX = "Name the variable that holds the right key: --key-env for this check, or api_key_env for the server."
_QUESTION = "Call the get_context_remaining tool, then tell me the number that it gives."
_SECONDS = 180
_MAX_TOKENS = 512
_APIS = {
    "chat": (CHAT, "max_tokens"),
    "responses": (RESPONSES, "max_output_tokens"),
    "messages": (MESSAGES, "max_tokens"),
}


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "fail"]
    subject: str
    text: str
    fix: str = ""


async def try_model(config: Config, target: Target, model: str, name: str, headers: Headers) -> AsyncIterator[Finding]:
    if not target.route.settings.enabled:
        text = f"enabled = false ({target.route.sources['enabled']}): requests pass through, and no reminder comes."
        yield Finding("warn", "budget", text)
        return
    api, length = _APIS[name]
    length = "max_completion_tokens" if api is CHAT and is_openai_hosted(target.route.model) else length
    body = encode({"model": model, api.history_field: [{"role": "user", "content": _QUESTION}], length: _MAX_TOKENS})
    with tempfile.TemporaryDirectory() as folder, Transom(config, store=f"{folder}/trial.db") as transom:
        request, caller = await transom.read(api, body), Caller("doctor", headers)
        before = await transom.preview(request, target, caller)
        yield _window(before, target.route)
        yield _budget(before, target.route)
        try:
            async with asyncio.timeout(_SECONDS):
                report, answer = await transom.collect(request, target, caller)
        except TimeoutError:
            yield Finding("fail", "reply", f"No reply came in {_SECONDS} seconds.", "See the model server's log.")
        else:
            for finding in _reply(report, answer):
                yield finding


def _window(report: Report, route: Route) -> Finding:
    found, budget = report.found, route.settings
    fix = "Set the size that the server has loaded: --context-window, or context_window in a [models] table."
    if found is None:
        text = "unknown: the upstream does not report it, and LiteLLM's model table does not have this name."
        return Finding("ok" if budget.auto_compact_limit or budget.work_budget else "warn", "window", text, fix)
    text = f"{found.tokens:,} tokens, from {found.source}."
    if found.provisional:
        return Finding("warn", "window", f"{text} That is a safe guess until the server has loaded the model.", fix)
    return Finding("ok", "window", text)


def _budget(report: Report, route: Route) -> Finding:
    if report.untouched_because:
        fix = "Load the model with a larger window, or lower output_reserve."
        return Finding("warn", "budget", f"Requests go untouched, with no reminder: {report.untouched_because}.", fix)
    tier = report.found.price_tier if report.found else None
    limits = limits_for(route.settings, report.context_window, report.base, None, tier)
    if limits is None:
        text = "Tokens left are unknown: no reminder comes, and no rollover until the upstream reports an overflow."
        return Finding("warn", "budget", text)
    when = f"The rollover comes at {limits.limit:,} tokens. A client's max tokens move that."
    if report.quiet_because:
        text = (
            f"Windows are quiet, as {report.quiet_because}. They have no reminder and no tools, unless you set "
            f"tools = true. {when}"
        )
        return Finding("ok", "budget", text)
    if not report.tools:
        key = "engage" if route.settings.tools else "tools"
        what = "The first window has" if route.settings.tools else "Windows have"
        source = route.sources.get(key)
        text = f"{what} no reminder and no tools, by `{key}` in {source}. {when}"
        return Finding("warn", "budget", text)
    rollover = min(filter(None, (limits.limit + limits.buffer, limits.cap)))
    text = (
        f"The reminder comes at {limits.limit - limits.threshold:,} tokens used, the limit at {limits.limit:,} and "
        f"the rollover at {rollover:,}. A client's system prompt, tools and max tokens move these."
    )
    return Finding("ok", "budget", text)


def _reply(report: Report, answer: bytes) -> Iterator[Finding]:
    if report.status in (401, 403):
        # Such an error may quote the key.
        yield Finding("fail", "reply", f"The upstream refuses the key ({report.status}).", KEY_FIX)
        return
    if not report.delivered:
        text = answer.decode(errors="replace")
        error = as_object(parse_object(text)).get("error")
        said = as_text(as_object(error).get("message") or error) or text
        yield Finding("fail", "reply", said if report.error else f"The upstream answered {report.status}: {said[:400]}")
        return
    if prompt := report.billed.prompt:
        yield Finding("ok", "reply", f"The model answers, and the upstream reports usage ({prompt:,}).")
    else:
        fix = "If the model's tokenizer is far from tiktoken's, set `tokenizer`."
        yield Finding("warn", "reply", "The model answers, but with no usage, so all counts are estimates.", fix)
    if Quirk.NO_TOOLS in report.quirks:
        text = "The upstream refuses tools. Conversations still roll over, but with no reminder, notes or search."
        fix = "Turn them on (llama.cpp: --jinja; vLLM: --enable-auto-tool-choice), or set tools = false."
        yield Finding("warn", "tools", text, fix)
    elif report.calls > 1:
        yield Finding("ok", "tools", "The model called Transom's tool when it was asked to.")
    elif report.tools:
        text = "The upstream takes tools, but the model did not call one when asked. Rollovers do not depend on that."
        yield Finding("warn", "tools", text, "For notes and search, use a model and a chat template that have tools.")
