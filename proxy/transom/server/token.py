"""The token that opens the dashboard where there are no `[keys]`."""

import hmac

from transom.store.tables import Tables


def dashboard_token(tables: Tables) -> str:
    """It follows from the store's secret, so whoever may read the store can get it, and every replica agrees."""
    return hmac.new(tables.salt.encode(), b"dashboard", "sha256").hexdigest()[:48]
