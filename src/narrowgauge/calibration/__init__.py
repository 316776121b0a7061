"""The engine of `calibrate`: prepare, observe, search, validate, write."""
