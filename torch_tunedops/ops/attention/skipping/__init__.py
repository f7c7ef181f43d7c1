"""`attention_tolerance`: a call chooses the blocks that it skips, and checks its choice on sampled rows."""
