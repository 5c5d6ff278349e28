"""Pure: finding what a history says about a query, for the history tool and for recall."""
