"""A lake's files on a disk or in a bucket: writing packs, and reading and checking blobs."""
