"""Machines that run our commands, and the agent that we put on them."""
