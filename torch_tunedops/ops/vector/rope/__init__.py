"""Rotary position embedding, with an optional RMSNorm before it."""
