"""Gemini CLI."""

from transom.launcher.launch import Launch


def refuse(launch: Launch) -> None:
    launch.refuse("Gemini CLI speaks only Google's own API, which Transom does not manage. Run it without Transom.")
