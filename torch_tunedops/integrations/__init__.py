"""Hooks that put the ops behind other libraries' own calls."""
