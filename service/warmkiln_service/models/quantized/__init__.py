"""Quantised formats: how their files are read, and how their weights are widened."""
