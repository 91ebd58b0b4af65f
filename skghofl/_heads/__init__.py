"""Models built from statistics."""
