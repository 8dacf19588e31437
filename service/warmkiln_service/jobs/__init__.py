"""Stored jobs: their database, their results, and which is taken next. It has no torch."""
