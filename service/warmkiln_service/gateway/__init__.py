"""The HTTP gateway. It knows the service only as a gRPC client does."""
