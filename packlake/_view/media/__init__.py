"""A sample's blobs for the viewer: reading, describing, drawing and converting them."""
