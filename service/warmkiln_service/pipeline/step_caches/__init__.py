"""Lossy ways to skip part of a denoiser at some steps."""
