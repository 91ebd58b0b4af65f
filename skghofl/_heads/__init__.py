"""Classifiers built from statistics."""
