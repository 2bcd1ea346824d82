"""Guards gRPC channels."""
