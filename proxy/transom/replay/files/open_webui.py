"""A chat in Open WebUI's export. One saved reply holds all the rounds of its tool calls."""

import html
import re

from transom.replay.files.branches import branch_of_map
from transom.replay.files.chat import TOOLS, Chat, time_in
from transom.replay.files.transcript import Transcript
from transom.wire.codec import Json, as_object, as_text, objects
from transom.wire.content import parts_of

# A reply with no `output` has its reasoning and its calls in its text, folded away. Only the results are sent again.
_FOLDED = re.compile(
    r'<details type="(?:reasoning|tool_calls|code_interpreter)"([^<>]*)>(?:(?!<details ).)*?</details>\n?', re.DOTALL
)
_RESULT = re.compile(r' result="([^"]*)"')


def is_chat(saved: Json) -> bool:
    return isinstance(as_object(_body(saved).get("history")).get("messages"), dict)


def read(saved: Json) -> Chat:
    transcript, body = Transcript("an Open WebUI export", "any system prompt set outside the chat", TOOLS), _body(saved)
    notes, history = transcript.notes, as_object(body.get("history"))
    nodes = as_object(history.get("messages"))
    branch = branch_of_map(
        nodes, "parentId", as_text(history.get("currentId")), lambda one: one.get("timestamp"), notes
    )
    notes.other_branches = len(nodes) - len(branch)
    transcript.instruct(as_text(as_object(body.get("params")).get("system")))
    for message in branch:
        text, _ = _parts(message.get("content"))
        notes.compactions += bool(message.get("contextSummary"))
        if message.get("sources"):
            notes.lack("what was retrieved")
        match as_text(message.get("role")):
            case "system":
                transcript.instruct(text)
            case "user":
                files = objects(message.get("files"))
                images = [as_text(file.get("url")) for file in files if _is_image(file)]
                if len(files) > sum(url.startswith("data:") for url in images):
                    notes.lack("what was attached")
                transcript.user(text, images)
            case "assistant":
                transcript.model = as_text(message.get("model")) or transcript.model
                transcript.time = time_in(message.get("timestamp"))
                for item in (output := objects(message.get("output"))):
                    _add(transcript, item)
                transcript.say("" if output else _FOLDED.sub(_unfolded, text))
                notes.failed_replies += not (output or text)
            case role:
                notes.unknown[role] += 1
    return transcript.finish()


def _add(transcript: Transcript, item: Json) -> None:
    call_id = as_text(item.get("call_id"))
    match item.get("type"):
        case "message":
            transcript.say(_parts(item.get("content"))[0])
        case "function_call":
            transcript.call(call_id, as_text(item.get("name")), as_text(item.get("arguments")))
        case "function_call_output":
            transcript.result(call_id, *_parts(item.get("output")))
        case "open_webui:code_interpreter":
            transcript.say(f"{as_text(item.get('code'))}\n{as_text(item.get('output'))}")


def _body(saved: Json) -> Json:
    return as_object(saved.get("chat")) or saved


def _parts(content: object) -> tuple[str, list[str]]:
    parts = parts_of(content)
    images = [as_text(part.get("image_url")) for part in parts if part.get("type") == "input_image"]
    return "".join(as_text(part.get("text")) for part in parts), images


def _is_image(file: Json) -> bool:
    return file.get("type") == "image" or as_text(file.get("content_type")).startswith("image/")


def _unfolded(folded: re.Match[str]) -> str:
    result = _RESULT.search(folded[1])
    return f"{html.unescape(result[1])}\n" if result else ""
