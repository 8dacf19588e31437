"""Protobuf in and out. Nothing below this package sees a request message."""
