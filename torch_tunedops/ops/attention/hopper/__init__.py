"""The warp-specialised forward kernel for GPUs with `wgmma`, in Gluon."""
