"""What a replica offers by name, in snapshots that a reload replaces."""
