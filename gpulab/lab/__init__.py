"""A lab: its settings, the catalogue they are checked against, its stack, and Google's API."""
