"""From a prompt's text to its encoders' results."""
