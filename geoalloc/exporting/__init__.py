"""A finished run, for transformers or llama.cpp."""
