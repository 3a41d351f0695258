"""The server process: it speaks gRPC, grants instances and watches workers."""
