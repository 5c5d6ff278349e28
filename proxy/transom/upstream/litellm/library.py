"""Imports litellm, with everything switched off by which it would call out, print or retry."""

import functools
import importlib
import logging
import os
import re
import sys
from importlib.metadata import version
from types import ModuleType
from typing import NoReturn

from transom.errors import SetupError, invalid

ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # any other mode reads .env files
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "MAX_IMAGE_URL_DOWNLOAD_SIZE_MB": "0",
}

# An operator who wants a cloud machine's own identity sets these to "false".
ENVIRONMENT_DEFAULTS = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

SETTINGS = {
    "suppress_debug_info": True,
    "disable_hf_tokenizer_download": True,
    "disable_anthropic_gemini_context_caching_transform": True,  # it would create billed caches for each cache marker
    "disable_token_counter": True,  # it would count each whole request on the event loop
    "modify_params": True,  # Claude goes on without thinking when a client has not echoed its thinking blocks
    "turn_off_message_logging": True,
    "user_url_validation": True,
}

LOGGERS = ("LiteLLM", "LiteLLM Proxy", "LiteLLM Router")

# Older ones, which Transom allows so that it installs beside LiteLLM's proxy, mistranslate Messages and failures.
OLDEST_THAT_TRANSLATES = (1, 115)


def check_version(table: str) -> None:
    """It reads the package's metadata, as an import takes seconds."""
    installed, wanted = version("litellm"), ".".join(map(str, OLDEST_THAT_TRANSLATES))
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < OLDEST_THAT_TRANSLATES:
        raise SetupError(
            f'models."{table}".litellm: a translated route needs litellm {wanted} or later, and {installed} is '
            f"installed. Run pip install 'litellm>={wanted}', or give Transom an environment of its own."
        )


@functools.cache
def load() -> ModuleType:
    """Takes seconds the first time, so call it in a thread."""
    os.environ.update(ENVIRONMENT)
    for variable, default in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(variable, default)
    # Each translated Messages call tries to import litellm's own server, and would take 0.2 s to fail.
    sys.modules["litellm.proxy.proxy_server"] = None  # type: ignore[assignment]
    litellm = importlib.import_module("litellm")
    for name, value in SETTINGS.items():
        setattr(litellm, name, value)
    for name in LOGGERS:
        logging.getLogger(name).disabled = True
    # When a client leaves a Messages stream, litellm's native bridge drops a future that holds this error.
    logging.getLogger("asyncio").addFilter(lambda record: "Rust execution closed" not in record.getMessage())
    # Bedrock's downloads ignore the size limit above, but pass this check first.
    vars(importlib.import_module("litellm.litellm_core_utils.url_utils"))["validate_url"] = _refuse_link
    return litellm


def _refuse_link(url: str, **_: object) -> NoReturn:
    raise invalid("This provider takes no links to images or files, and Transom fetches none. Send the data inline.")
