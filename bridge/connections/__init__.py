"""A client's connections to servers and their workers."""
