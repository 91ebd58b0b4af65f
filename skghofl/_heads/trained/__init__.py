"""Heads that are trained in torch, on synthetic rows."""
