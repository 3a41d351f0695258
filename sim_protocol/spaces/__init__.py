"""Gymnasium spaces: on the wire, and as rules for values."""

from sim_protocol.spaces.codec import EVERYONE, MASK_KEY, OpaqueSpace, Spaces, of_actors, pack_space, unpack_space

__all__ = ["EVERYONE", "MASK_KEY", "OpaqueSpace", "Spaces", "of_actors", "pack_space", "unpack_space"]
