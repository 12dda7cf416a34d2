"""A lakehouse and PyTorch loader for training image and video models."""

__version__ = "0.1.0"
