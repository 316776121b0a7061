"""Each command's options, and the samples, metrics and runtimes that they name."""
