"""Our own kernels, on the CPU. Python decides and the C++ core computes."""
