"""Writes transitions to disk, in the format that RLlib's offline algorithms read."""
