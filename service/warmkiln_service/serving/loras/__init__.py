"""Requests' sets of LoRAs, merged or as factors."""
