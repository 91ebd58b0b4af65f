"""Heads with Gaussian classes."""
