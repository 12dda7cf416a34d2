"""The order for `shuffle="blocks"`, in which a rank reads runs of neighbouring blobs with one request each."""
