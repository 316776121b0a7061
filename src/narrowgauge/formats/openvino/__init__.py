"""Reads, cuts, quantizes and writes OpenVINO IR files."""
