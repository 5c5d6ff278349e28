"""Records for the dashboard what no step holds: the cost of handoffs and of failed requests, and failed handoffs."""

from collections.abc import Sequence

from msgspec import Struct

from transom.cost import Prices, tally_of_calls
from transom.engine import causes
from transom.engine.caller import Caller
from transom.engine.calls import Failure
from transom.store.rows import Incident
from transom.store.store import Store
from transom.upstream.message import keys_in, short_message
from transom.wire.bill import Charge


class Bookkeeper(Struct, frozen=True):
    store: Store
    caller: Caller
    model: str
    conversation: str
    listed_as: tuple[str, str]
    prices: Prices

    def note_failed_handoff(self, refusal: Failure | None) -> None:
        cause = causes.of_upstream(refusal) if refusal else causes.NO_USABLE_HANDOFF
        status = refusal.status if refusal else 200
        incident = Incident("handoff", cause, status, self.caller.tenant, self.model, self.conversation)
        keys = keys_in(self.caller.headers, self.caller.query)
        self.store.note(incident, short_message(refusal.body, keys) if refusal else "")

    def add_cost(self, charges: Sequence[Charge]) -> None:
        """The store drops the cost of a conversation that has no step yet."""
        spent = tally_of_calls([charge.usage for charge in charges], self.prices)
        if spent.prompt:
            self.store.spend((self.conversation, *self.listed_as), spent)
