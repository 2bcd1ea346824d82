"""gRPC channels."""
