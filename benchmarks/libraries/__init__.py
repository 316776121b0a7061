"""Races what `calibrate` writes against a task library's own export, inside that library."""
