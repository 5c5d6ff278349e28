"""Transom inside any ASGI server, on standard ASGI only."""
