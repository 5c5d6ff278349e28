"""The clients that `transom run` knows, by the names of their programs."""

from collections.abc import Callable

from transom.launcher.clients import (
    aider,
    claude_code,
    cline,
    codex,
    continue_cli,
    copilot,
    gemini,
    mini_swe_agent,
    ollama,
    opencode,
    pi,
    qwen_code,
)
from transom.launcher.launch import Launch

CLIENTS: dict[str, Callable[[Launch], None]] = {
    "aider": aider.redirect,
    "claude": claude_code.redirect,
    "cline": cline.redirect,
    "cn": continue_cli.redirect,
    "codex": codex.redirect,
    "copilot": copilot.redirect,
    "gemini": gemini.refuse,
    "mini": mini_swe_agent.redirect,
    "mini-swe-agent": mini_swe_agent.redirect,
    "ollama": ollama.redirect,
    "opencode": opencode.redirect,
    "pi": pi.redirect,
    "qwen": qwen_code.redirect,
}
