"""The decoder with an FFN width for each layer: its shape, initial weights, loss and files."""
