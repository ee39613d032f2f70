"""A session folder: its manifest and its tables."""
