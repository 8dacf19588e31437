"""Narrow weights: how their files are read, and how they are rounded, held and widened."""
