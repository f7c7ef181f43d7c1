"""Search, cache and dispatch, shared by every op. Nothing here knows an op by name."""
