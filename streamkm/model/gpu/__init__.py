"""The scoring step on an NVIDIA GPU. Importing a module of this package requires CuPy."""
