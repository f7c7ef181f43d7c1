"""The warp-specialised Gluon kernel for sm90."""
