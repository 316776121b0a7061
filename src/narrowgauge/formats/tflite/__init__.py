"""Reads, cuts, quantizes and writes TFLite and circle files."""
