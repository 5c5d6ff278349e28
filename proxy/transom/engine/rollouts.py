"""The spending limit that an agent shares with its sub-agents."""

import asyncio
import time
from dataclasses import dataclass

from transom.config import schema
from transom.engine.caller import Caller
from transom.errors import Problem
from transom.history.canonical import digest
from transom.lru import Lru
from transom.store.store import Store

_REMEMBERED = 10_000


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
        """The tokens left, once they are at most a fifth of the limit or two requests of this size."""
        left = self.limit - self.spent
        return left if left <= max(self.limit // 5, 2 * next_request) else None


class Rollouts:
    def __init__(self, settings: schema.Rollout, store: Store) -> None:
        self.settings = settings
        self._store = store
        self._roots: Lru[tuple[str, str], str] = Lru(_REMEMBERED)
        self._spent: Lru[tuple[str, str], int] = Lru(_REMEMBERED)
        """Each root's spending. This and `_roots` are read in place of a store that has failed."""
        self._owed: Lru[tuple[str, str], int] = Lru(_REMEMBERED)
        """Tokens that could not be written. They are added to the rollout's next write."""

    async def account(self, caller: Caller, conversation: str) -> Account | None:
        limit, tenant = self.settings.limit_tokens, caller.tenant
        through = self.settings.id or caller.rollout or caller.parent_session
        if limit is None or not (through or caller.session or conversation):
            return None
        member = _name(caller.session or conversation or through)
        name = _name(through) if through else member
        if stored := await self._store.attempt(lambda: self._store.tables.rollout(tenant, name)):
            root, spent = stored
            spent += self._owed.get((tenant, root)) or 0
            self._roots.put((tenant, name), root)
            self._spent.put((tenant, root), spent)
        else:
            root = self._roots.get((tenant, name)) or name
            spent = self._spent.get((tenant, root)) or 0
        return Account(tenant, root, member, limit, spent)

    async def spend(self, account: Account, tokens: int) -> None:
        key = account.tenant, account.root
        account.spent = max(account.spent, self._spent.get(key) or 0) + tokens
        self._spent.put(key, account.spent)
        self._roots.put((account.tenant, account.member), account.root)
        # The tokens are spent even if the client leaves now.
        await asyncio.shield(self._write(account, tokens + (self._owed.pop(key) or 0)))

    async def _write(self, account: Account, tokens: int) -> None:
        key = account.tenant, account.root

        async def write() -> bool:
            await self._store.tables.spend(*key, account.member, tokens, int(time.time()))
            return True

        if not await self._store.attempt(write):
            self._owed.put(key, tokens + (self._owed.get(key) or 0))


def _name(text: str) -> str:
    return f"{digest(text):016x}"
