"""Aligning clients whose features differ in distribution."""
