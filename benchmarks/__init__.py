"""Times FastPath and its peers through ``Trainer.fit``. Run ``python -m benchmarks --help``."""
