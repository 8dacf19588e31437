"""Decides which engines a request uses, builds or times. It is pure, and needs no model."""
