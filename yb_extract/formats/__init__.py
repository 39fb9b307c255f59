"""Records as the JSON messages that other tools already consume."""
