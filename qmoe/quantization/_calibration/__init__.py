"""Rounding weights to suit the inputs that they will meet."""
