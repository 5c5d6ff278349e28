"""Pure: what a window holds, how full it is, and what happens when it is full."""
