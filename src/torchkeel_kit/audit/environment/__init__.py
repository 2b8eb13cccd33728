"""`keel audit --env`: all that an environment has installed. Nothing in it is imported or run."""
