"""Hosts simulators behind the gRPC protocol. Imports neither Ray nor torch."""
