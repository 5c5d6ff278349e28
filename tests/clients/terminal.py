"""A shell in a terminal, which tmux provides."""

import subprocess
import time
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from tests.cli import wait_for


class Terminal:
    def __init__(self, socket, env):
        self._socket, self._env = socket, env | {"TERM": "xterm-256color", "LANG": "C.UTF-8"}

    def tmux(self, *arguments):
        command = ["tmux", "-S", self._socket, "-f", "/dev/null", *arguments]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, check=True).stdout

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    def wait_for(self, text):
        def is_shown():
            time.sleep(0.2)
            return text in self.screen

        try:
            wait_for(is_shown, 120)
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.screen}") from None
        return self.screen

    def type(self, text):
        self.tmux("send-keys", "-l", text)
        self.wait_for(text)
        # The agents take an Enter that follows text at once for part of a paste.
        time.sleep(0.5)
        self.tmux("send-keys", "Enter")

    def start(self, command):
        self.type(f'clear; {command}; echo "ended with $?"')

    def ended(self):
        return self.wait_for("ended with 0")


@contextmanager
def terminal_in(home):
    # A socket's path must be short.
    with TemporaryDirectory() as folder:
        terminal = Terminal(f"{folder}/socket", home.env)
        terminal.tmux("new-session", "-d", "-x", "400", "-y", "60", "-c", home.project, "bash --norc")
        try:
            yield terminal
        finally:
            terminal.tmux("kill-server")
