"""The three APIs: JSON to items, edits to JSON, and rounds to one reply."""
