"""The Lightning loop and its callbacks."""
