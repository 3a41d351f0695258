"""Fills in a config from the simulator and the machine."""
