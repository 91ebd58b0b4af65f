"""Differential privacy, and the ledger of what it has cost."""
