"""From a session's tables to its summary and findings."""
