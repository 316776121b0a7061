"""Where a model runs: here, in a child process or on a cluster; and the cache."""
