"""A single run as its user holds it: its state, its file and its result."""
