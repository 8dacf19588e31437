"""Where files are: names in an operator's folders, the hub, and the store of weights."""
