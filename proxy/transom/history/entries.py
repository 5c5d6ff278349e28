"""What an outline records of a message that Transom sees for the first time."""

from transom.history.history import History
from transom.history.items import Item, Role
from transom.history.kinds import Kind, text_of
from transom.history.match import core_of
from transom.history.outline import SYSTEM_PROMPT, Author, OutlineEntry, size_of

# Examples are few and short. More than this in a first request is a conversation that began elsewhere.
_MOST_SEEDED_REPLIES = 16
_MOST_SEEDED_TOKENS = 4000


def entry_of(history: History, position: int, message_id: int, replier: Author) -> OutlineEntry:
    """`replier` is the author if the message is an assistant's."""
    role = history.roles[position]
    digest = SYSTEM_PROMPT if position < history.head else history.digests[position]
    core = digest & 0xFFFFFFFF
    author = replier if role == Role.ASSISTANT else Author.CLIENT
    is_tool_message = role == Role.TOOL or bool(history.facts.calling[position])
    size = size_of(history.peek(position)) if is_tool_message else 0
    if role == Role.USER:
        item = history.peek(position)
        core = core_of(item)
        author = Author.PERSON if _is_a_persons(item) else Author.CLIENT
        is_tool_message = bool(item.results)
        size = size_of(item) if is_tool_message else 0
    return OutlineEntry(digest, message_id, core, size, role, author, is_tool_message)


def first_user(history: History) -> int:
    """The `core` of the first message that a person sent, or 0."""
    position = -1
    while (position := history.roles.find(Role.USER, position + 1)) >= 0:
        if _is_a_persons(item := history.peek(position)):
            return core_of(item)
    return 0


def ends_in_prefill(history: History) -> bool:
    """An assistant message that no user message precedes is a summary that the client has compacted to."""
    return history.is_reply(len(history) - 1) and Role.USER in history.roles


def replies_are_examples(history: History) -> bool:
    """Whether the assistant messages of a first request are the client's own."""
    if 1 in history.facts.calling or history.roles.count(Role.ASSISTANT) > _MOST_SEEDED_REPLIES:
        return False
    replies = history.backwards(Role.ASSISTANT, len(history))
    return sum(history.weight(at, at + 1) for at in replies) <= _MOST_SEEDED_TOKENS


def _is_a_persons(item: Item) -> bool:
    if item.text.strip():
        return bool(text_of(item, Kind.TYPED))
    return bool(item.media) and not item.results
