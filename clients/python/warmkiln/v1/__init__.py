"""Generated from protos/warmkiln/v1 by `make protos`."""
