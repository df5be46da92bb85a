"""The child process that holds the weights and the cache, and executes steps."""
