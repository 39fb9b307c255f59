"""The Extract: the capture loop, the relation cache, loads, and the commands that set it up."""
