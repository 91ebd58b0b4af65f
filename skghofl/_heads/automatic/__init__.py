"""The head that chooses its own model."""
