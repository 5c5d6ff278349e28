"""The cost of a chat client that wraps its newest message, and sends it bare the next time."""

from msgspec.json import encode

from bench.contenders import WINDOWS
from bench.report import Table, at_most
from bench.traffic import SIZES, Conversation, reply_to, said
from bench.turns import Load, take_turns, warm

_TURNS_UNTIL_PROVED = 5
_OVER_ORDINARY = 2


class Chat(Conversation):
    """After an agent's history it only chats, so that no call id can prove it."""

    def __init__(self, name, api):
        super().__init__(name, api, SIZES["1M"], stream=True)
        self.wraps, self._bare, self._grow = False, None, self._chat

    def _chat(self, _):
        if self._bare:
            self._items[-1] = self._bare
        self._items += map(encode, said(self.api, reply := reply_to(self.name, self._turn - 1)))
        while reply_to(self.name, self._turn).arguments:
            self._turn += 1
        text = f"{reply.text}\n[cue {self.name} {self._turn}]"
        self._bare = encode({"role": "user", "content": text})
        wrapped = encode({"role": "user", "content": f"<context>{reply.text * 20}</context>\n{text}"})
        self._items.append(wrapped if self.wraps else self._bare)
        self._turn += 1


async def rewritten(stage, options):
    contenders = await warm(stage, options, *WINDOWS)
    table = Table("A client that rewrites its newest message", "CPU ms for each request of 1M tokens, streamed.")
    for api in options.api:
        cpu = {}
        for wraps in (False, True):
            label = f"{'wrapped' if wraps else 'bare'}-{api}"
            talks = [Chat(f"{label}-{number}", api) for number in range(2)]
            for talk in talks:
                for request in [talk.next() for _ in range(_TURNS_UNTIL_PROVED)]:
                    for contender in contenders:
                        await contender.ask(request)
                talk.wraps = wraps
            cpu[wraps], _ = await take_turns(stage, label, contenders, talks, Load(2, 4 * options.times, 3, 1))
        for name in WINDOWS:
            ordinary, wrapped = cpu[False][name], cpu[True][name]
            verdict = at_most(wrapped / ordinary, _OVER_ORDINARY)
            table.row({"API": api, "Window": name, "Ordinary": ordinary, "Rewritten": wrapped, "Ratio": verdict})
