"""Reading, running and checking a generative model's folder."""
