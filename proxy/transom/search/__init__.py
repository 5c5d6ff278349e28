"""Pure: finding what a history says about a query."""
