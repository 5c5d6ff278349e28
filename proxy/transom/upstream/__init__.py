"""Calling model servers, and reading what they say of themselves."""
