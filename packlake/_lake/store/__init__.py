"""Bytes on a disk or in a bucket: a lake's files, packs and blobs, and this machine's cache folder."""
