"""Figures. Importing one imports matplotlib."""
