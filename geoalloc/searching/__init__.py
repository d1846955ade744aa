"""The parts of `geoalloc search`: its settings and files, its arithmetic, and what it prints."""
