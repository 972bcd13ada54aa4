"""The child process that runs kernels; the only code that touches a device."""
