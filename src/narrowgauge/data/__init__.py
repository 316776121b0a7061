"""Reads and preprocesses the user's samples. It is internal."""
