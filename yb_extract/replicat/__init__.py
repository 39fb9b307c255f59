"""Delivers a trail: one loop, and one folder for each kind of target."""
