"""What only a video has: its lengths, its frames and sound, and VAEs that decode in chunks."""
