"""Each kind of model behind one contract. `opening.py` alone tells the kinds apart."""
