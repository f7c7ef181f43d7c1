"""The warp-specialised backward kernel for GPUs with `wgmma`, in Gluon."""
