"""Captures a program as CUDA graphs, and replays them."""
