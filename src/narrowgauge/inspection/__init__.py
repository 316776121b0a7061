"""The engines of `inspect`, `extract` and `doctor`."""
