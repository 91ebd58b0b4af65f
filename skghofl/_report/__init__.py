"""Plots, and the report that gathers them. matplotlib is imported when first needed."""
