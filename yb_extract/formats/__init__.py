"""Records as the JSON messages that other tools already consume, and as Python's own types."""
