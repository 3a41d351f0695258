"""What carries messages: gRPC's settings, framed sockets and shared memory."""
