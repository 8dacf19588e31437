"""The inference service. docs/architecture.md follows a request through it."""
