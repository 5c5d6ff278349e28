"""A chat in ChatGPT's export. A call is a message to a recipient other than "all", and has no id."""

from itertools import count, filterfalse, groupby

from transom.replay.files.branches import branch_of_map
from transom.replay.files.chat import SYSTEM_PROMPT, TOOLS, Chat, time_in
from transom.replay.files.transcript import Transcript
from transom.wire.codec import Json, as_object, as_text
from transom.wire.content import parts_of

_TEXTS = ("text", "result", "user_profile", "user_instructions", "model_set_context")
_INSTRUCTIONS = ("user_editable_context", "model_editable_context")
_REASONING, _REASONING_TOOL = ("thoughts", "reasoning_recap"), "a8km123"
_RESULTS = "some tool results"


def is_chat(saved: Json) -> bool:
    return isinstance(saved.get("mapping"), dict)


def read(saved: Json) -> Chat:
    transcript, nodes = Transcript("a ChatGPT export", SYSTEM_PROMPT, TOOLS), as_object(saved.get("mapping"))
    notes, call_id = transcript.notes, ""
    branch = branch_of_map(nodes, "parent", as_text(saved.get("current_node")), _time_of, notes)
    messages = [as_object(node["message"]) for node in branch if node.get("message")]
    notes.other_branches = sum(bool(as_object(node).get("message")) for node in nodes.values()) - len(messages)
    numbers = count(1)
    for role, run in groupby(filterfalse(_is_reasoning, messages), _role):
        if role == "tool":
            _answer(transcript, call_id, list(run))
        else:
            for message in run:
                call_id = _add(transcript, message, next(numbers))
    return transcript.finish()


def _add(transcript: Transcript, message: Json, number: int) -> str:
    """Returns an id if the message is a call."""
    role, about, (text, images) = _role(message), as_object(message.get("metadata")), _parts(message)
    transcript.model = as_text(about.get("model_slug")) or transcript.model
    transcript.time = time_in(message.get("create_time"))
    if about.get("attachments") or images:
        transcript.notes.lack("what was attached")
    if about.get("search_result_groups"):
        transcript.notes.lack(_RESULTS)
    if role == "system" or _kind(message) in _INSTRUCTIONS:
        transcript.instruct(text)
    elif role == "user":
        transcript.user(text, images)
    elif role != "assistant":
        transcript.notes.unknown[role] += 1
    elif message.get("recipient") in ("all", None):
        transcript.say(text)
    else:
        transcript.call(call_id := f"call_{number}", as_text(message["recipient"]), text)
        return call_id
    return ""


def _answer(transcript: Transcript, call_id: str, answers: list[Json]) -> None:
    """A tool may answer in several messages, or unasked, as with the text of an upload. Neither takes a turn."""
    parts = list(map(_parts, answers))
    text, images = "\n".join(text for text, _ in parts if text), [image for _, some in parts for image in some]
    if images or not all(text for text, _ in parts):
        transcript.notes.lack(_RESULTS)
    if call_id:
        transcript.result(call_id, text, images)
    else:
        transcript.user(text, images)


def _time_of(node: Json) -> object:
    return as_object(node.get("message")).get("create_time")


def _role(message: Json) -> str:
    return as_text(as_object(message.get("author")).get("role"))


def _kind(message: Json) -> str:
    return as_text(as_object(message.get("content")).get("content_type"))


def _is_reasoning(message: Json) -> bool:
    """Its summary, which is only shown."""
    return _kind(message) in _REASONING or as_object(message.get("author")).get("name") == _REASONING_TOOL


def _parts(message: Json) -> tuple[str, list[str]]:
    content = as_object(message.get("content"))
    parts = parts_of(content.get("parts"))
    texts = [*(content.get(name) for name in _TEXTS), *(part.get("text") for part in parts)]
    images = [as_text(part.get("asset_pointer")) for part in parts if part.get("content_type") == "image_asset_pointer"]
    return "\n".join(map(as_text, filter(None, texts))), images
