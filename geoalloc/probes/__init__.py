"""Forward-pass measurements of a decoder."""
