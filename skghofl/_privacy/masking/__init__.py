"""The secure sum: keys, masks, absent sites and masked uploads."""
