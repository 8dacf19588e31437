"""Makes a model from single files: what each is, which go together, and what they leave unsaid."""
