"""Folding LoRA adapters into the weights that they adapt."""
