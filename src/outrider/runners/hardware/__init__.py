"""What this machine has, and which kernels and how many threads suit it."""
