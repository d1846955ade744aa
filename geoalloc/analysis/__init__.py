"""Paired statistics, tables and figures."""
