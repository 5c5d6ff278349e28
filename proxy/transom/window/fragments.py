"""The texts that Transom adds to a window."""

import re

from transom.history.canonical import digest
from transom.window.prompts import escape, prompts, tagged
from transom.window.settings import Budget
from transom.window.tools import Tool

# Many other servers silently hoist or drop a late system message.
_OPENAI_HOSTED = re.compile(r"(?:ft:)?(?:gpt-(?!oss|j|neo)[3-9]|gpt-\d\d|chatgpt-|codex-|o[1-9](?:-|:|$))", re.I)


def is_openai_hosted(model: str) -> bool:
    return bool(_OPENAI_HOSTED.match(model))


def label(*parts: object) -> str:
    return f"{digest(*parts):016x}"[-8:]


def with_names(text: str, tools: tuple[str, ...]) -> str:
    """Calls each tool by the name that it has in this window."""
    for name in tools:
        text = text.replace(Tool.named(name), name)
    return text


def guidance(text: str, tools: tuple[str, ...], room: int | None) -> str:
    """The room is rounded, so that conversations with the same system prompt share the provider's cache."""
    size = (
        prompts().window_size.format(n_tokens=f"{round(room, 2 - len(str(room))):,}")
        if room
        else prompts().no_window_size
    )
    return tagged("context_guidance", with_names(text, tools).replace("{window_size}", size)) if text else ""


def identity(budget: Budget, thread: str, number: int, agent: str) -> str:
    name = " ".join((agent or budget.agent_name).split())[:100] if budget.identity == "name" else ""
    lines = [
        f"Agent name: {escape(name)}" if name else f"Thread id: {thread}",
        f"First context window id: {label(thread, 1)}",
        f"Current context window id: {label(thread, number)}",
    ]
    if number > 1:
        lines.append(f"Previous context window id: {label(thread, number - 1)}")
    return tagged("context_window", "\n".join(lines))


def reminder(budget: Budget, tools: tuple[str, ...], remaining: int) -> str:
    return tagged(
        "context_reminder", with_names(budget.reminder_template, tools).replace("{n_remaining}", str(remaining))
    )


def fallback(budget: Budget, tools: tuple[str, ...]) -> str:
    return tagged("context_fallback", with_names(budget.fallback_prompt, tools))


def rollout_notice(remaining: int) -> str:
    return tagged("context_rollout", prompts().rollout.format(n_remaining=remaining))


def handoff_request(budget: Budget, tools: tuple[str, ...], tokens: int, uses_tools: bool) -> str:
    """`uses_tools` says whether the client has tools of its own."""
    topics = prompts().work_topics if uses_tools else prompts().chat_topics
    text = budget.handoff_prompt.replace("{n_words}", str(max(30, tokens // 2))).replace("{topics}", topics)
    notes = prompts().notes_are_kept if Tool.NOTES.name_in(tools) else ""
    form = prompts().handoff_form if tools else ""
    return tagged("handoff_request", with_names("\n".join(filter(None, (text, notes, form))), tools))


def seed(budget: Budget, tools: tuple[str, ...]) -> str:
    recall = prompts().recall if Tool.HISTORY.name_in(tools) else ""
    return with_names(f"{recall}\n{budget.seed_message}".strip(), tools)
