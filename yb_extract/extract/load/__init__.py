"""Loads: copying a table into the trail while its changes keep flowing."""
