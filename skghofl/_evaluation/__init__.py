"""Judging models at the sites, from counts that add up."""
