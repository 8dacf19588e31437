"""LoRAs: finding their files, matching their keys to a model's layers, and merging them."""
