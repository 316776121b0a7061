"""Reads label and annotation files."""
