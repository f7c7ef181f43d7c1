"""A linear whose weight and input are 8-bit."""
