"""Choosing schemes to meet a size."""
