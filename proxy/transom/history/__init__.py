"""Pure: histories, their canonical form, and the steps taken on them."""
