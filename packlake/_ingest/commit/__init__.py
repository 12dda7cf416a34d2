"""The last step of ingest: packing checked samples, and committing their rows.

`ledger.py` knows what the lake has, `packer.py` stores the bytes, `rows.py` works out each row, and `writer.py`
commits. The rest tells which sample an item is, and which samples are gone.
"""
