"""Decides whose call the device runs next, and runs it."""
