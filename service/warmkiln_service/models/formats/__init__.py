"""What is in a file: safetensors, pickles, GGUF and diffusers' folders, read and converted."""
