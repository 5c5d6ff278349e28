"""What `transom run` does to a command before it starts it. `clients/` has one function for each client."""
