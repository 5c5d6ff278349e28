"""Tells the forms apart by what a file holds, whatever its name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, ValidationError
from msgspec.json import Decoder

from transom.errors import Problem, SetupError
from transom.replay.files import chatgpt, claude_code, codex, disk, open_webui, pi, requests
from transom.replay.files.chat import Chat, Listed
from transom.replay.files.values import Values, split
from transom.wire.codec import Json, as_count, as_object, as_text, decode, objects


class _Label(Struct):
    title: Any = None
    id: Any = None
    conversation_id: Any = None
    update_time: Any = None
    updated_at: Any = None


_label = Decoder(_Label)


def chats_in(file: Path) -> list[Listed]:
    with _blaming(file):
        parts = disk.contents(file)
    chats = []
    for name, data in parts.items():
        with _blaming(f"{file}: {name}" if name else file):
            values = split(data)
            chats += _chats(file, values) if values.values or values.fault or not name else []
    if not chats:
        raise SetupError(f"{file} holds no chats.")
    return chats


def open_chat(listed: Listed, where: str, model: str | None) -> Chat:
    with _blaming(where):
        recording, notes = listed.read()
        if model:
            recording = replace(recording, fields={**recording.fields, "model": model})
        # Reading the params checks the fields.
        if recording.api.params(recording.whole) and recording.replies:
            return Chat(recording, notes)
        raise ValueError(f"it has no user message.{'' if notes.form else f' {requests.FORMS}'}")


def _chats(file: Path, found: Values) -> list[Listed]:
    values = []
    for value in map(decode, found.values):
        # An export may begin with entries that are no chats.
        for form in (chatgpt, open_webui):
            if not found.fault and form.is_chat(as_object(value)):
                return [_listed(raw, form.read) for raw in found.values]
        values.append(value)
    if (entries := objects(values)) and (chat := _session(file, entries)):
        chat.notes.damaged_lines += found.damaged_lines
        return [Listed(lambda: chat)]
    if found.fault:
        raise ValueError(found.fault if found.values else f"{found.fault} {requests.FORMS}")
    return requests.chats(values)


def _listed(raw: Raw, read: Callable[[Json], Chat]) -> Listed:
    try:
        label = decode(raw, _label)
    except ValidationError:
        label = _Label()
    return Listed(
        lambda: read(as_object(decode(raw))),
        as_text(label.title),
        as_text(label.conversation_id or label.id),
        as_count(label.update_time or label.updated_at),
    )


def _session(file: Path, entries: list[Json]) -> Chat | None:
    if codex.is_session(entries):
        return _rollout(file, codex.wrapped(entries))
    return next((form.read(entries) for form in (pi, claude_code) if form.is_session(entries)), None)


def _rollout(file: Path, lines: list[Json]) -> Chat:
    """With the lines of the files that it goes on from."""
    near, seen, part, earlier, damaged = disk.rollouts_near(file), set(), lines, list[Json](), []
    while base := codex.base_of(part):
        name, end = base
        path = next((one for one in near if name and one.name.partition(".")[0].endswith(name)), None)
        if path is None:
            raise ValueError(f"it goes on from rollout-*{name:.60}.jsonl, which is not found. Put that file beside it.")
        if path in seen:
            raise ValueError(f"the files that it goes on from form a cycle, at {path.name}.")
        seen.add(path)
        with _blaming(path):
            found = split(next(iter(disk.contents(path).values())))
            part = objects([decode(raw) for raw in found.values]) or [{}]
        earlier[:0] = [line for line in part[1:] if as_count(line.get("ordinal")) < end]
        damaged += [f"{path.name} has damaged lines, which are left out."] if found.fault else []
    chat = codex.read([lines[0], *earlier, *lines[1:]])
    chat.notes.remarks += damaged
    later = [one for one in near if f"{codex.thread_of(lines)}_" in one.name and one.name > file.resolve().name]
    chat.notes.remarks += [f"This session was rewound, and goes on in {one}." for one in later[-1:] if one not in seen]
    return chat


@contextmanager
def _blaming(where: Path | str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"{where}: cannot read it: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{where}: the file is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise SetupError(f"{where}: it is nested too deeply.") from None
    except (ValueError, Problem) as error:
        raise SetupError(f"{where}: {error}") from None
