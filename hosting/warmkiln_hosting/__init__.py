"""What both services need to run: gRPC servers, settings, telemetry, and safe files."""
