"""The moves that do less work, and the choice of encodings for a generative model."""
