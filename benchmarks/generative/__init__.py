"""Language and speech models beside the peers: `python -m benchmarks.generative`."""
