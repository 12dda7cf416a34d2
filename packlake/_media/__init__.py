"""Probing and decoding of images, videos and tensors: bytes in, arrays out."""
