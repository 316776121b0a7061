"""From the user's options to samples, metrics and runtimes."""
