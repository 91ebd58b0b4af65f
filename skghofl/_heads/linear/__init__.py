"""Heads for several labels and for numbers, by least squares."""
