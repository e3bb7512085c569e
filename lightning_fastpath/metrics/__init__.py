"""Step times, throughput, FLOPs and the environment that they were measured in."""
