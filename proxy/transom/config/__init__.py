"""Settings: their schema, where they come from, and how they merge for one model."""
