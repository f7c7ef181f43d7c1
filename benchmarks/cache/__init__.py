"""How the cache scales with its number of entries. Needs no GPU."""
