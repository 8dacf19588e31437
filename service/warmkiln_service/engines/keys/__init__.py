"""What names a plan and an engine."""
