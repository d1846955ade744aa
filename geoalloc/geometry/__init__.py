"""Geometry of point clouds: arrays in, numbers out."""
