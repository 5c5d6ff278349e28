"""What Transom did, put together for people: the dashboard, `transom show` and `transom status` read this."""
