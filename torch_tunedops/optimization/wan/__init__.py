"""The encoder and the decoder of the VAEs of Wan and Qwen-Image, run channels-last on their own weights."""
