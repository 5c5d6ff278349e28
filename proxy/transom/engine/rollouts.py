"""The spending limit that an agent shares with its sub-agents."""

import time
from dataclasses import dataclass

from transom.config import schema
from transom.conversation.canonical import digest
from transom.engine.caller import Caller
from transom.errors import Problem
from transom.lru import Lru
from transom.store.keeper import Keeper


@dataclass(slots=True)
class Account:
    tenant: str
    root: str
    member: str
    limit: int
    spent: int

    def check(self) -> None:
        if self.spent >= self.limit:
            message = (
                f"This rollout has spent {self.spent:,} tokens, and its limit is {self.limit:,} ([rollout] "
                "limit_tokens in Transom's config). Start a new rollout, or raise it."
            )
            raise Problem(429, "rollout_limit_exceeded", message)

    def left_if_near(self, next_request: int) -> int | None:
        """Near is the last fifth, or so little that the request after this one may be the last."""
        left = self.limit - self.spent
        return left if left <= max(self.limit // 5, 2 * next_request) else None


class Rollouts:
    def __init__(self, settings: schema.Rollout, keeper: Keeper) -> None:
        self._settings = settings
        self._keeper = keeper
        self._last_known: Lru[tuple[str, str], tuple[str, int]] = Lru(10_000)

    async def account(self, caller: Caller, conversation: str) -> Account | None:
        limit = self._settings.limit_tokens
        if limit is None:
            return None
        member = _name(caller.session or conversation)
        through = self._settings.id or caller.rollout or caller.parent_session
        key = caller.tenant, _name(through) if through else member
        remembered = self._last_known.get(key) or (key[1], 0)
        root, spent = await self._keeper.attempt(lambda: self._keeper.tables.rollout(*key)) or remembered
        spent = (
            max(spent, (self._last_known.get((caller.tenant, root)) or (root, 0))[1]) if self._keeper.failure else spent
        )
        return Account(caller.tenant, root, member, limit, spent)

    async def spend(self, account: Account, tokens: int) -> None:
        account.spent += tokens
        tenant, root, member = account.tenant, account.root, account.member
        for name in (root, member):
            self._last_known.put((tenant, name), (root, account.spent))
        await self._keeper.attempt(lambda: self._keeper.tables.spend(tenant, root, member, tokens, int(time.time())))


def _name(text: str) -> str:
    return f"{digest(text):016x}"
