"""The search for the cheapest model within the threshold. It cannot reach the holdout."""
