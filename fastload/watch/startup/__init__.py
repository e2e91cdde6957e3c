"""The directory that `fastload watch` adds to PYTHONPATH, for its sitecustomize.py."""
