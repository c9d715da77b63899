"""The kernels of libraries, each as a declared function that is held to one back end."""
