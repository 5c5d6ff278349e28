"""The engine behind every door: the exchange loop, and all that outlives a request."""
