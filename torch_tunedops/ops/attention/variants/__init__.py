"""Attention with its log-sum-exp and a backward pass: windows, caps, ALiBi, sinks, dropout and packed sequences."""
