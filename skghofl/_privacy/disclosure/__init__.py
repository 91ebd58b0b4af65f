"""The guard on rows: what stays at a site, and what the server may keep of a sum."""
