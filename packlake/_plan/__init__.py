"""Planning an epoch as pure functions of metadata, with no I/O and no torch.

The modules here decide what one sample looks like: its bucket, crop, window and caption. `order` decides which samples
an epoch holds, and when each rank gets them. All randomness comes from `draws`.
"""
