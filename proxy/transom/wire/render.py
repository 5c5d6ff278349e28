"""Applying a view to a request. Whatever is not edited goes upstream as the bytes that the client sent."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from transom.history.items import Role
from transom.history.steps import Quirk
from transom.window.cutting import cut_item
from transom.window.prompts import prompts
from transom.window.recall import recall_text
from transom.window.tools import Tool
from transom.window.view import Answer, Edit, Keep, Part, Replay, Say, View
from transom.wire import content
from transom.wire.api import DROP, Api
from transom.wire.codec import Json, decode, encode, objects
from transom.wire.markers import marked_at_end
from transom.wire.request import Request

Piece = bytes | memoryview
_FILLS = frozenset({Quirk.FILL_REASONING, Quirk.FILL_SIGNATURE})


def render(request: Request, view: View, model: str) -> list[Piece]:
    api, history = request.api, request.history
    changes = api.options(request, view)
    if view.handoff and api.has_hosted_tools(request):
        changes |= _no_hosted_calls(request, view)
    if model != request.params.model:
        changes["model"] = model
    fields = dict(request.fields)
    for name, value in changes.items():
        if value is DROP:
            fields.pop(name, None)
        else:
            fields[name] = encode(value)
    if view.tools and (api.can_forbid_calls or not view.forbid_calls):
        own = own_tools(api, view.tools)
        has_theirs = request.tools().number and "tools" in fields
        fields["tools"] = b"%b,%b]" % (fields["tools"][:-1], own) if has_theirs else b"[%b]" % own

    head: list[Piece] = [request.span(0, history.head)] if history.head else []
    if view.preamble and view.developer:
        head.append(encode(api.say("developer", view.preamble)))
    elif view.preamble and (name := api.preamble_field(request) or ""):
        key = "preamble", fields.get(name), view.preamble
        fields[name] = request.remembered(key, lambda: _extended_field(request, name, view.preamble))
    elif view.preamble:
        head = _extended_head(request, view.preamble)
    parts = marked_at_end(request, view.parts) if view.has_rounds else view.parts
    messages: list[Piece] = []
    for piece in head:
        messages += piece, b","
    for part in parts:
        if isinstance(part, Keep) and _FILLS.isdisjoint(view.quirks):
            if part.start < part.stop:
                messages += *request.span_in_pieces(part.start, part.stop), b","
        else:
            for piece in _pieces(request, part, view):
                messages += (piece, b",") if len(piece) > 2 else ()

    # The history's own field has an empty value, so the messages go right after it.
    members = [b"%b:%b" % (encode(name), raw) for name, raw in fields.items()]
    place = list(fields).index(api.history_field) + 1
    before, after = b",".join(members[:place]), b",".join([b"]", *members[place:]])
    return [b"{", before, b"[", *messages[:-1], after, b"}"]


@lru_cache(maxsize=64)
def own_tools(api: Api, names: tuple[str, ...]) -> bytes:
    return encode([api.tool(name, prompts().tools[Tool.named(name)]) for name in names])[1:-1]


def _no_hosted_calls(request: Request, view: View) -> Json:
    """The changes that keep a provider from running its own tools in an ask, where nobody would see what they did.

    Taking tools away loses all of the prompt cache, so that is only for an upstream that takes no `tool_choice`.
    """
    api = request.api
    if Quirk.NO_TOOL_CHOICE not in view.quirks:
        return api.options(request, replace(view, forbid_calls=True))
    others = [tool for tool in objects(request.value("tools", Any)) if not api.is_hosted(tool)]
    return {"tools": others or DROP, **dict.fromkeys(api.hosting_fields, DROP)}


def _extended_field(request: Request, name: str, preamble: str) -> bytes:
    return encode(content.extended_prompt(decode(request.fields.get(name, b"null")), preamble))


def _extended_head(request: Request, preamble: str) -> list[Piece]:
    api, last = request.api, request.history.head - 1
    if last < 0:
        return [encode(api.say("system", preamble))]

    def extend() -> bytes:
        message = request.message(last)
        if "content" not in message:
            return encode([message, api.say("system", preamble)])[1:-1]
        return encode({**message, "content": api.extended(message.get("content"), preamble)})

    extended = request.remembered((request.history.facts.fingerprints[last], preamble), extend)
    return [request.span(0, last), extended] if last else [extended]


def _pieces(request: Request, part: Part, view: View) -> Iterator[Piece]:
    api, history = request.api, request.history
    fill = tuple(filter(_FILLS.__contains__, view.quirks))
    plain = Quirk.PLAIN_REPLIES in view.quirks
    match part:
        case Keep(start, stop):
            for index in range(start, stop):
                is_reply = history.roles[index] == Role.ASSISTANT
                yield from _pieces(request, Edit(index), view) if is_reply else [request.span(index, index + 1)]
        case Edit(marker=int()):
            yield encode(_edited(request, part, fill))[1:-1]
        case Edit(index):
            # All tenants share this cache, and a digest is blind to some of what a passage shows.
            shown = index, *[passage.at for passage in part.recalled]
            key = part, fill, *[(history.facts.fingerprints[at], history.id_of(at)) for at in shown]
            yield request.remembered(key, lambda: encode(_edited(request, part, fill))[1:-1])
        case Say(text, developer, media, marker):
            parts = [one for index in media for one in api.media_in(request.message(index))]
            message = api.say("developer" if developer else "user", text, parts)
            # A marker needs parts, and the form must not change when the client moves its markers on.
            if not developer and 1 in history.facts.marked:
                api.make_markable(message)
            yield encode(_marked(request, message, marker))
        case Replay(messages, False, None) if not (fill or plain):
            yield from messages
        case Replay(messages, unsigned, marker):
            for raw in messages:
                message = api.plain(decode(raw)) if plain else decode(raw)
                yield encode(_marked(request, _with_reasoning(api, message, unsigned, fill), marker))
        case Answer(calls, results, theirs, suffix, marker, repeated):
            answers = api.results(calls, results, [one for edit in theirs for one in _edited(request, edit, ())])
            if suffix and (follower := api.append(answers[-1], suffix)):
                answers.append(follower)
            _marked(request, answers[-1], marker)
            answers += (one for index in repeated for one in _edited(request, Edit(index, unmarked=True), ()))
            yield from map(encode, answers)


def _edited(request: Request, edit: Edit, fill: tuple[Quirk, ...]) -> list[Json]:
    api, message = request.api, request.message(edit.index)
    if edit.unmarked:
        api.unmark(message)
    if edit.cut:
        item = request.history[edit.index]
        api.rewrite(message, item, cut_item(item, edit.cut, request.history.id_of(edit.index)))
    if edit.recalled or edit.quotes:
        recalled = recall_text(request.history, edit.recalled, edit.quotes)
        message["content"] = api.prepended(message.get("content"), recalled)
    if edit.suffix and (follower := api.append(message, edit.suffix)):
        return [message, follower]
    _marked(request, message, edit.marker)
    return [_with_reasoning(api, message, edit.unsigned, fill if request.history.is_reply(edit.index) else ())]


def _with_reasoning(api: Api, message: Json, unsigned: bool, fill: tuple[Quirk, ...]) -> Json:
    if unsigned:
        api.unsign(message)
    for quirk in fill:
        api.fill_reasoning(message, quirk == Quirk.FILL_SIGNATURE)
    return message


def _marked(request: Request, message: Json, source: int | None) -> Json:
    if source is not None:
        request.api.mark(message, request.api.marker(request.message(source)))
    return message
