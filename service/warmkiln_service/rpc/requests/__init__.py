"""Reads and checks the fields of request messages."""
