"""Training with Lightning. Start at fit.py, which is the run itself."""
