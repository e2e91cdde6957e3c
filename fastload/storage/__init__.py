"""Checksummed records, and the LMDB and shared-memory stores that hold them."""
