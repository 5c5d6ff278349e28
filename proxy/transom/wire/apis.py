"""The APIs that Transom manages, by their paths under `/v1`."""

from transom.wire.api import Api
from transom.wire.chat.api import Chat
from transom.wire.messages.api import Messages
from transom.wire.responses.api import Responses

CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
APIS: dict[str, Api] = {api.path: api for api in (CHAT, RESPONSES, MESSAGES)}
