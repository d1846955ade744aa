"""The typed schema of every setting."""
