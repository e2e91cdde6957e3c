"""CachedDataset, the function cache that it shares with the adapters, and sample serialization."""
