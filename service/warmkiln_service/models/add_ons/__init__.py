"""The files that add to a model: LoRAs, embeddings and IP-Adapters."""
