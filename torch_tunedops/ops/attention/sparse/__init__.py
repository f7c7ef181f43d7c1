"""The lists of the blocks that a tile visits, for every kernel that skips the others."""
