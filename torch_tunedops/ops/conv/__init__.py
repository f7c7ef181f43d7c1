"""The causal convolution of video VAEs, channels-last, with the residual, the norm and the SiLU that follow it."""
