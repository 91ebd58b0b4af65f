"""Heads with Gaussian classes, and the estimates that they share."""
