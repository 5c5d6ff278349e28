"""The token that opens the dashboard where there are no `[keys]`."""

import hmac

from transom.store.tables import Tables


def dashboard_token(tables: Tables) -> str:
    """It follows from the store's secret, so whoever may read the store can get it, and every replica agrees."""
    return hmac.new(tables.salt.encode(), b"dashboard", "sha256").hexdigest()[:48]


def store_mark(tables: Tables) -> str:
    """It tells one store from another, and opens nothing, so a server shows it to anyone."""
    return hmac.new(tables.salt.encode(), b"mark", "sha256").hexdigest()[:16]
