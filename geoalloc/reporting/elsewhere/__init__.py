"""Runs that were trained in another framework, read from a table."""
