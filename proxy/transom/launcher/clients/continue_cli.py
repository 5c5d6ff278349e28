"""Continue CLI. It takes an address only from its config, so it gets a copy of that file."""

import json
from pathlib import Path

from transom.launcher.documents import Document, first_file, put, read_dotenv, read_yaml, tables
from transom.launcher.launch import NEVER, Launch
from transom.launcher.providers import ANTHROPIC, OPENAI, OPENROUTER

_USUAL = {"anthropic": f"{ANTHROPIC}/v1", "openai": OPENAI, "openrouter": OPENROUTER}
# These speak chat completions at the `apiBase` that the user gives.
_WITH_AN_ADDRESS = ("cerebras", "groq", "llama.cpp", "lmstudio", "mistral", "ollama", "together", "vllm", "xAI")
_MANAGED = (*_USUAL, *_WITH_AN_ADDRESS)


def redirect(launch: Launch) -> None:
    path = _config_file(launch)
    config = read_yaml(path)
    for model in tables(config, "models"):
        provider = str(model.get("provider"))
        if provider not in _MANAGED:
            continue
        given = model.get("apiBase")
        # A model with an address has a key for that address, so `--upstream` does not stand in for it.
        usual = "" if given else _USUAL.get(provider, "")
        if url := launch.providers.redirect(provider, given, usual):
            # It resolves a path against the address, which would lose its last part without the slash.
            model["apiBase"] = f"{url}/"
            put(model, ["defaultCompletionOptions", "contextLength"], NEVER)
    if not (launch.providers.reached or launch.providers.missed):
        launch.refuse(f"{path} has no model with an apiBase and one of these providers: {', '.join(_MANAGED)}.")
    _anchor_blocks(launch, config, path.parent)
    # JSON is valid YAML.
    copy = json.dumps(config, ensure_ascii=False, default=str, indent=1)
    launch.command.replace("--config", value=launch.write("config.yaml", copy))
    launch.changes.append("does not compact")


def _config_file(launch: Launch) -> Path:
    folders = launch.folders
    moved = launch.path_in("CONTINUE_GLOBAL_DIR")
    moved = moved or folders.path(read_dotenv(folders.current / ".env").get("CONTINUE_GLOBAL_DIR"))
    path = folders.path(launch.command.value("--config")) or (moved or folders.home / ".continue") / "config.yaml"
    if not first_file(path):
        launch.refuse(f"{path} is not a file. Transom needs a local config that lists its models.")
    return path


def _anchor_blocks(launch: Launch, config: Document, folder: Path) -> None:
    """It looks for a block's file in the current folder and then beside the config, where the copy has none."""
    for section in config:
        for block in tables(config, section):
            relative = str(block.get("uses", "")).removeprefix("file://")
            if found := first_file(launch.folders.current / relative, folder / relative):
                block["uses"] = str(found)
