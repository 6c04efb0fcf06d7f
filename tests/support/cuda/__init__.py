"""CUDA with no GPU: PTX kernels retargeted to the host, and a stand-in for the driver that runs them."""
