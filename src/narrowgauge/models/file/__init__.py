"""A model that is one file, or a folder with one such file and its configs."""
