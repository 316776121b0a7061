"""Hints, and their resolution by layer."""
