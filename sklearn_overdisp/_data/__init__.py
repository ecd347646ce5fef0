"""Check and encode what the user passes, and cut it into blocks."""
