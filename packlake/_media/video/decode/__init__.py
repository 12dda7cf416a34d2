"""Decoding chosen frames of a probed video to cropped RGB."""
