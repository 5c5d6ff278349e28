"""pi. It has no flag or variable for an address, so an extension moves its providers."""

import json

from transom.launcher.documents import dig, read_json, table
from transom.launcher.launch import Launch
from transom.launcher.providers import ANTHROPIC, OPENAI, OPENROUTER

_BUILT_IN = {
    "anthropic": ANTHROPIC,
    "openai": OPENAI,
    "cerebras": "https://api.cerebras.ai/v1",
    "deepseek": "https://api.deepseek.com",
    "groq": "https://api.groq.com/openai/v1",
    "openrouter": OPENROUTER,
    "xai": "https://api.x.ai/v1",
}
_UNMANAGED = ("google", "google-vertex", "amazon-bedrock")
# A provider whose models are not all where Transom took them to be, as after another extension, is left alone.
_EXTENSION = """
export default function (pi) {
  pi.on("session_start", (_, context) => {
    for (const [name, { from, to }] of Object.entries(providers)) {
      const models = context.modelRegistry.getAll().filter((model) => model.provider === name);
      if (models.length && models.every((model) => model.baseUrl === from)) pi.registerProvider(name, { baseUrl: to });
    }
  });
  pi.on("session_before_compact", (_, { model }) => ({ cancel: model.baseUrl === providers[model.provider]?.to }));
}
"""


def redirect(launch: Launch) -> None:
    folder = launch.path_in("PI_CODING_AGENT_DIR") or launch.folders.home / ".pi/agent"
    providers = table(read_json(folder / "models.json"), "providers")
    moves = {}
    for name in _BUILT_IN | providers:
        if name in _UNMANAGED:
            continue
        given = dig(providers, name, "baseUrl")
        usual = _BUILT_IN.get(name, "")
        if url := launch.providers.redirect(name, given, usual):
            moves[name] = {"from": given or usual, "to": url}
    script = f"const providers = {json.dumps(moves)};{_EXTENSION}"
    launch.command.add("--extension", value=launch.write("transom.js", script))
    launch.changes.append("has an extension that stops it from compacting")
