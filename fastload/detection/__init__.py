"""Built caches of detection data, and the loader that turns them into batches."""
