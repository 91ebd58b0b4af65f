"""Evaluating models at the sites, from sums that add."""
