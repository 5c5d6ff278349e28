"""Points a command at Transom, gives it a work budget, and says what was done."""

from collections.abc import Mapping
from pathlib import Path

from transom.config.schema import Config, Model
from transom.errors import SetupError
from transom.launcher.clients import CLIENTS, unknown
from transom.launcher.launch import Launch
from transom.window.settings import Budget

DEFAULT_WORK_BUDGET = 100_000
# A window may pass its limit by a buffer of a tenth of its room. The rest is for one more reply and its results.
_SHARE_OF_CLIENTS_LIMIT = 0.85


def prepare(command: list[str], environment: Mapping[str, str], config: Config, address: str, scratch: Path) -> Launch:
    """Transom listens at `address`. Files that the command needs are written to `scratch`."""
    launch = Launch(command, environment, config, address, scratch)
    redirect = CLIENTS.get(launch.name, unknown.redirect)
    redirect(launch)
    _check_something_is_reached(launch)
    launch.config = _with_default_budget(config, launch.compacts_at)
    launch.first_line = _claim(launch) if launch.name in CLIENTS else unknown.first_line(launch)
    if launch.providers.missed:
        launch.first_line += f" It goes past Transom where {_why_missed(launch)}"
    return launch


def _check_something_is_reached(launch: Launch) -> None:
    providers = launch.providers
    if providers.reached:
        return
    if providers.missed:
        launch.refuse(_why_missed(launch))
    fix = "Give it a key or a base URL in its own config" if providers.has_named_upstream else "Name it with --upstream"
    raise SetupError(f"Cannot tell which provider {launch.name} would use. {fix}.")


def _with_default_budget(config: Config, compacts_at: int | None) -> Config:
    """The base is not known until the first request, so the client's limit becomes a bound on the whole window."""
    chosen = config.budget.model_fields_set
    if "work_budget" in chosen:
        return config
    defaults = {"work_budget": DEFAULT_WORK_BUDGET}
    if compacts_at and "auto_compact_limit" not in chosen:
        defaults["auto_compact_limit"] = int(compacts_at * _SHARE_OF_CLIENTS_LIMIT)
    models = config.models
    if config.budget.avoid_price_rise is None and config.budget.stays_under_price_rise:
        # Only a size that the user chose may take a window past a rise in its price.
        defaults["avoid_price_rise"] = True
        models = {name: _with_own_choice(table) for name, table in models.items()}
    return config.model_copy(update={"budget": config.budget.model_copy(update=defaults), "models": models})


def _with_own_choice(table: Model) -> Model:
    return table if table.stays_under_price_rise else table.model_copy(update={"avoid_price_rise": False})


def _claim(launch: Launch) -> str:
    budget = launch.config.budget
    providers = ", ".join(launch.providers.reached)
    claim = f"{launch.name} runs through Transom, which passes its requests on to {providers}. {_when_it_acts(budget)}"
    if launch.changes:
        claim += f" For this run, {launch.name} {' and '.join(launch.changes)}."
    # Only a request shows whether the client uses a login, which may be in the system's keychain.
    if budget.tools == "auto" and any(name.split()[0] == "anthropic" for name in launch.providers.reached):
        claim += " On a Claude subscription login, Transom is quiet: it adds no tools or reminders."
    return claim


def _when_it_acts(budget: Budget) -> str:
    goes_on = "goes on in a fresh context window, with a summary"
    if not budget.work_budget:
        return f"There is no work budget, so when space runs out, the conversation {goes_on}."
    tokens = max(budget.work_budget, budget.min_absolute_work_room)
    when = f"After about {tokens:,} tokens, or sooner if space runs out, the conversation {goes_on}."
    if tokens < DEFAULT_WORK_BUDGET and budget.min_work_multiple:
        # The first request has yet to show their size.
        when += f" The budget is at least {budget.min_work_multiple:g} times the size of the system prompt and tools."
    return when


def _why_missed(launch: Launch) -> str:
    names = ", ".join(dict.fromkeys(launch.providers.missed))
    return f"the address of {names} is not a plain http(s) URL, free of passwords and references."
