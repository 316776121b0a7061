"""The default label-free drop beside the task's own, for each role of an output."""
