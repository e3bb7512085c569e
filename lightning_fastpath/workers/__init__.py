"""Compiling in other processes, which fill Inductor's cache while the trainer goes on."""
