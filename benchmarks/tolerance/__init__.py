"""Speed against error under `attention_tolerance`."""
