"""The settings of `warmkiln serve`. Importing them does not import torch."""
