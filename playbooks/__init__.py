"""Procedures, written to be read from top to bottom."""
