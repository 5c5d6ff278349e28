"""A chat in ChatGPT's export. A call is a message to a recipient other than "all", and has no id."""

from transom.replay.files.branches import branch_of_map
from transom.replay.files.chat import SYSTEM_PROMPT, TOOLS, Chat
from transom.replay.files.transcript import Transcript
from transom.wire.codec import Json, as_object, as_text
from transom.wire.content import parts_of

_TEXTS = ("text", "result", "user_profile", "user_instructions", "model_set_context")
_INSTRUCTIONS = ("user_editable_context", "model_editable_context")
_SHOWN_ONLY = ("thoughts", "reasoning_recap")


def is_chat(saved: Json) -> bool:
    return isinstance(saved.get("mapping"), dict)


def read(saved: Json) -> Chat:
    transcript, nodes = Transcript("a ChatGPT export", SYSTEM_PROMPT, TOOLS), as_object(saved.get("mapping"))
    notes, call_id = transcript.notes, ""
    branch = branch_of_map(nodes, "parent", as_text(saved.get("current_node")), notes)
    messages = [as_object(node["message"]) for node in branch if node.get("message")]
    notes.other_branches = sum(bool(as_object(node).get("message")) for node in nodes.values()) - len(messages)
    for number, message in enumerate(messages):
        author, content, about = (as_object(message.get(name)) for name in ("author", "content", "metadata"))
        role, kind = as_text(author.get("role")), as_text(content.get("content_type"))
        text, images = _parts(content)
        transcript.model = as_text(about.get("model_slug")) or transcript.model
        if about.get("attachments") or images:
            notes.lack("what was attached")
        if kind in _SHOWN_ONLY:
            continue
        if role == "system" or kind in _INSTRUCTIONS:
            transcript.instruct(text)
        elif role == "user":
            transcript.user(text, images)
            call_id = ""
        elif role == "assistant" and message.get("recipient") in ("all", None):
            transcript.say(text)
        elif role == "assistant":
            transcript.call(call_id := f"call_{number}", as_text(message["recipient"]), text)
        elif role != "tool":
            notes.unknown[role] += 1
        elif call_id or text or images:
            # A tool may answer several times, or unasked.
            if not call_id:
                transcript.call(call_id := f"call_{number}", as_text(author.get("name")), "{}")
            transcript.result(call_id, text, images)
            call_id = ""
        if role == "tool" and not (text or images):
            notes.lack("some tool results")
    return transcript.finish()


def _parts(content: Json) -> tuple[str, list[str]]:
    parts = parts_of(content.get("parts"))
    texts = [*(content.get(name) for name in _TEXTS), *(part.get("text") for part in parts)]
    images = [as_text(part.get("asset_pointer")) for part in parts if part.get("content_type") == "image_asset_pointer"]
    return "\n".join(map(as_text, filter(None, texts))), images
