"""A client sends each tool call with one result, right after its reply. Its file need not hold them so."""

from transom.history.items import Call, Role
from transom.replay.files.chat import STAMP, Notes
from transom.wire.api import Api
from transom.wire.apis import RESPONSES
from transom.wire.codec import Json, as_text

_NO_RESULT = "Interrupted."


def paired(api: Api, messages: list[Json], notes: Notes) -> list[Json]:
    """Each message holds at most one result. The calls of a last reply stay open, as no request followed it."""
    done: list[Json] = []
    waiting: list[Call] = []
    held: list[Json] = []
    running: set[str] = set()
    replying = False

    def close() -> None:
        notes.unanswered_calls += len(waiting)
        done.extend(result for call in waiting for result in api.results((call,), (_NO_RESULT,), []))
        done.extend(held)
        waiting.clear()
        held.clear()

    for message in messages:
        try:
            item = api.item(message)
        except ValueError as error:
            message.pop(STAMP, None)
            raise ValueError(f"the message {as_text(message):.80} is malformed: {error}.") from None
        goes_on, replying = replying and api is RESPONSES, item.role in (Role.ASSISTANT, Role.ASIDE)
        answered = next((call for call in waiting for result in item.results if call.id == result.call_id), None)
        if answered:
            waiting.remove(answered)
            done.append(message)
        elif replying:
            if not goes_on:
                close()
            running.update(item.running)
            waiting += [call for call in item.calls if call.id not in running]
            done.append(message)
        elif item.results and item.results[0].call_id not in running:
            notes.stray_results += 1
        else:
            held.append(message)
    if not replying:
        close()
    return done
