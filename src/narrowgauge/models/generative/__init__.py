"""A generative model: a folder of files that run together, token by token."""
