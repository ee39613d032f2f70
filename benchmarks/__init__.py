"""Measurements beside peers, in one run. `invoke bench` runs them."""
