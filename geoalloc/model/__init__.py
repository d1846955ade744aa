"""The variable-width decoder: construction, initialisation, loss and saving."""
