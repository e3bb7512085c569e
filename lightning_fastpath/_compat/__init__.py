"""Every private name of torch that the package uses, and what it knows of FSDP, APEX, torchmetrics and TensorBoard.

Nothing else in the package may name one. Each name here has a test of what it is relied on for, in ``tests/compat``.
"""
