"""What the worker does about kernels that compile."""
