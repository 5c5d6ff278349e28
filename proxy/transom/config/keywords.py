"""The settings that `wrap`, `TransomMiddleware` and `Transom` take by name, typed for a program's type checker."""

import os
from typing import Literal, TypedDict

from transom.config.schema import Config

Amount = int | str
"""A number of tokens, such as 32768 or "32k"."""


class Keywords(TypedDict, total=False):
    """They are two keys of `[store]`, and all those of `[budget]`. None leaves a setting as it is."""

    archive: bool | None
    remember: Literal["off", "user", "tenant"] | None
    enabled: bool | None
    context_window: Amount | None
    output_reserve: Amount | None
    work_budget: Amount | None
    auto_compact_limit: Amount | None
    avoid_price_rise: bool | None
    idle_rollover: bool | None
    cache_seconds: int | None
    reminder_threshold: Amount | None
    fallback_buffer: Amount | None
    min_work_multiple: float | None
    min_absolute_work_room: Amount | None
    user_trail_max_tokens: Amount | None
    tail_max_tokens: Amount | None
    tool_output_max_tokens: Amount | None
    keep_tools: list[str] | None
    max_hidden_rounds: int | None
    usage: Literal["last", "billed"] | None
    ask_for_handoff: bool | None
    tools: bool | Literal["auto"] | None
    history_notes: bool | None
    recall: bool | None
    engage: Literal["always", "when_needed"] | None
    carrier: Literal["auto", "developer", "inline"] | None
    identity: Literal["thread", "name"] | None
    agent_name: str | None
    tokenizer: str | None
    guidance_message: str | None
    reminder_template: str | None
    fallback_prompt: str | None
    handoff_prompt: str | None
    handoff_model: str | None
    embedding_model: str | None
    seed_message: str | None


class Options(Keywords, total=False):
    store: str | os.PathLike[str] | None
    config: Config | str | os.PathLike[str] | None
