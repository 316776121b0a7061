"""The code that runs where the models do: in a worker process, or on a device over SSH.

A device has Python 3.9 or later, NumPy and a runtime, and nothing else. So this package imports
only the modules that `sending.PORTABLE` lists, which import-linter checks. What needs more, such
as reading a model file, is one of the callbacks in `execution/remote/callbacks.py`.
"""
