"""opencode. It takes a config from a variable, which overrides its files."""

import json

from transom.launcher.documents import Document, dig, is_on, merged, parse_json, put, read_json, table
from transom.launcher.launch import Launch
from transom.launcher.providers import ANTHROPIC, OPENAI, OPENROUTER

_INLINE = "OPENCODE_CONFIG_CONTENT"
_FILES = ("opencode.jsonc", "opencode.json")
_BUILT_IN = {
    "anthropic": f"{ANTHROPIC}/v1",
    "openai": OPENAI,
    "cerebras": "https://api.cerebras.ai/v1",
    "deepseek": "https://api.deepseek.com",
    "groq": "https://api.groq.com/openai/v1",
    "mistral": "https://api.mistral.ai/v1",
    "openrouter": OPENROUTER,
    "xai": "https://api.x.ai/v1",
}
_ADDRESS_VARIABLES = {"anthropic": "ANTHROPIC_BASE_URL", "openai": "OPENAI_BASE_URL"}
_UNMANAGED = ("google", "google-vertex", "google-vertex-anthropic", "amazon-bedrock")


def redirect(launch: Launch) -> None:
    inline = parse_json(launch.environment.get(_INLINE, ""), _INLINE)
    providers = table(merged(inline, _files(launch)), "provider")
    urls = _redirect_built_in(launch, providers)
    for name, provider in providers.items():
        if not urls.get(name) and name not in _UNMANAGED:
            urls[name] = launch.providers.redirect(name, dig(provider, "options", "baseURL"))
    for name, url in urls.items():
        if url:
            put(inline, ["provider", name, "options", "baseURL"], url)
    launch.variables[_INLINE] = json.dumps(inline)
    launch.variables["OPENCODE_DISABLE_AUTOCOMPACT"] = "1"
    launch.variables["OPENCODE_DISABLE_PRUNE"] = "1"
    launch.changes.append("does not compact")


def _redirect_built_in(launch: Launch, providers: Document) -> dict[str, str | None]:
    data = launch.path_in("XDG_DATA_HOME") or launch.folders.home / ".local/share"
    logins = read_json(data / "opencode/auth.json")
    # A login with a token fetches its config from elsewhere, so any provider may have another address.
    if any(dig(login, "token") for login in logins.values()):
        return {}
    urls = {}
    for name, usual in _BUILT_IN.items():
        provider = providers.get(name)
        has_key = launch.environment.get(f"{name.upper()}_API_KEY") or dig(logins, name, "key")
        # Naming a provider turns it on, so only those in use are named.
        if not has_key and provider is None:
            continue
        if any(dig(model, "provider", "api") for model in table(provider, "models").values()):
            continue
        given = dig(provider, "options", "baseURL") or dig(provider, "api")
        if not given and name in _ADDRESS_VARIABLES:
            given = launch.environment.get(_ADDRESS_VARIABLES[name])
        urls[name] = launch.providers.redirect(name, given, usual)
    return urls


def _files(launch: Launch) -> Document:
    folders = launch.folders
    paths = []
    if moved := launch.path_in("OPENCODE_CONFIG_DIR"):
        paths += [moved / name for name in _FILES]
    paths += [folders.home / ".opencode" / name for name in _FILES]
    if not is_on(launch.environment.get("OPENCODE_DISABLE_PROJECT_CONFIG")):
        paths += [path for name in _FILES for path in folders.upward(f".opencode/{name}")]
        paths += [path for name in _FILES for path in folders.upward(name)]
    user = (launch.path_in("XDG_CONFIG_HOME") or folders.home / ".config") / "opencode"
    return read_json(*paths, launch.path_in("OPENCODE_CONFIG"), *(user / name for name in (*_FILES, "config.json")))
