"""What both services need to run as gRPC servers."""
