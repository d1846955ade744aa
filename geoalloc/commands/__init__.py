"""One module for each verb: what it does, from top to bottom."""
