"""What an exchange needs that lasts longer than a request, or touches the store."""
