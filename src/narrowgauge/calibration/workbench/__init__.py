"""Building, observing and measuring the candidates of a model file."""
