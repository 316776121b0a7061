"""The engine of `calibrate`: split, observe, search, check and deliver."""
