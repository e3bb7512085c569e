# @package model
# Graphs and kernels alone. It warms up in seconds.
fastpath:
  backend: eager
