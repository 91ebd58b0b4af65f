"""Frozen torch networks. Only a site that embeds imports them, so a server needs no torch."""
