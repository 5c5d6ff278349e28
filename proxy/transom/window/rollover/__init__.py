"""Pure: what the next window holds."""
