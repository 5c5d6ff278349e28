"""The `transom serve` process: guards, routes, metrics and the dashboard."""
