"""Turns results into RLlib episodes, and the outputs of a policy into actions."""
