"""Run the Hopper kernels' own source on the CPU, since Triton's interpreter does not take Gluon.

It checks results, bounds, deadlocks, and that every access to shared memory is ordered after the last by a barrier. It
knows nothing of layouts, registers or the compiler, so it is no substitute for a run on a GPU.
"""
