"""Pure: histories, their canonical form, the steps taken on them, and search."""
