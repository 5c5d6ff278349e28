"""Imports litellm, with everything switched off by which it would call out, print or retry."""

import functools
import importlib
import logging
import os
from types import ModuleType
from typing import NoReturn

from transom.errors import invalid

ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # any other mode reads .env files
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_RUST": "false",  # its native code would not see the guard on links
}

# An operator who wants a cloud machine's own identity sets these to "false".
ENVIRONMENT_DEFAULTS = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}

SETTINGS = {
    "suppress_debug_info": True,
    "disable_hf_tokenizer_download": True,
    "disable_anthropic_gemini_context_caching_transform": True,  # it would create billed caches for each cache marker
    "turn_off_message_logging": True,
    "user_url_validation": True,
}

LOGGERS = ("LiteLLM", "LiteLLM Proxy", "LiteLLM Router")


@functools.cache
def load() -> ModuleType:
    """Takes seconds the first time, so call it in a thread."""
    os.environ.update(ENVIRONMENT_DEFAULTS | dict(os.environ) | ENVIRONMENT)
    litellm = importlib.import_module("litellm")
    for name, value in SETTINGS.items():
        setattr(litellm, name, value)
    for name in LOGGERS:
        logging.getLogger(name).disabled = True
    # No setting stops every download of a link in a message, but each download passes this check first.
    vars(importlib.import_module("litellm.litellm_core_utils.url_utils"))["validate_url"] = _refuse_link
    return litellm


def _refuse_link(url: str, **_: object) -> NoReturn:
    raise invalid("This provider takes no links to images or files, and Transom fetches none. Send the data inline.")
