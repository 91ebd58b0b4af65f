"""Pieces that every layer uses."""
