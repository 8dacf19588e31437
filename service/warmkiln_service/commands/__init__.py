"""Subcommands of `warmkiln`. Each imports torch only after it has read its flags."""
