"""Stubs generated from proto/sim_protocol/v1/simulator.proto by `make stubs`."""
