"""Metrics, their confidence bounds, and timing."""
