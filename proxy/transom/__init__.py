"""Transom: a reverse proxy that gives any client an endless conversation."""
