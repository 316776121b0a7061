"""Reads, runs and checks a generative model's folder."""
