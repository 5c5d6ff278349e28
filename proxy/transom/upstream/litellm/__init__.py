"""Upstreams that do not speak the client's API, reached through the litellm library."""
