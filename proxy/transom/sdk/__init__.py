"""Transom inside a client: its upstream is the client's own HTTP client."""
