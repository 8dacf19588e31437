"""From a plan's files to an engine: binding, memory, and the check against eager PyTorch."""
