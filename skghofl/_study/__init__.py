"""Whole steps of a study: collecting, fitting, predicting and model files."""
