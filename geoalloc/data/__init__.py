"""Documents, tokenizers, token files and batch order."""
