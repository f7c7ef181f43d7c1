"""Rows rounded to 8 bits, each with its scale, and the norm that may come first."""
