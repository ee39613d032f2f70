"""A summary for people: in the terminal, and as one page."""
