"""What people must see of a conversation though no step records it: failed handoffs, and calls that led to no reply."""

from collections.abc import Sequence
from typing import NamedTuple

from transom.cost import Tally
from transom.engine import causes
from transom.engine.calls import Failure
from transom.store.rows import Incident
from transom.store.store import Store
from transom.wire.bill import Charge, total_of


class Stepless(NamedTuple):
    store: Store
    tenant: str
    model: str
    conversation: str
    listed_as: tuple[str, str]

    def handoff_failed(self, refusal: Failure | None) -> None:
        cause, status = (causes.of_upstream(refusal), refusal.status) if refusal else (causes.NO_USABLE_HANDOFF, 200)
        self.store.note(Incident("handoff", cause, status, self.tenant, self.model, self.conversation))

    def tally(self, charges: Sequence[Charge]) -> list[Charge]:
        """Counts them now, as no reply may follow. Returns them marked, so that one that does counts them no more."""
        usage = total_of([charge for charge in charges if not charge.tallied])
        if usage.prompt:
            spent = Tally(prompt=usage.prompt, cached=usage.cached, written=usage.completion)
            self.store.spend((self.conversation, *self.listed_as), spent)
        return [charge._replace(tallied=True) for charge in charges]
