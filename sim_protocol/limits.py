"""The limits that both sides enforce. docs/protocol.md states them for users."""

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 256 << 20
# Leaves room in a message for the form and for small replies that travel along.
MAX_VALUE_BYTES = 240 << 20
MAX_FORM_BYTES = 16_000_000
MAX_DEPTH = 32
# Parts are leaves and containers; an array of any size is one. A part can take no bytes, so
# without these a short message could describe a huge value.
MAX_PARTS_IN_VALUE = 500_000
MAX_PARTS_IN_BATCH = 8_000_000
MAX_SPACE_ELEMENTS = 64 << 20
MAX_INSTANCES = 16_384
MAX_STREAMS = 512
HEARTBEAT_S = 1.0
