"""One training loop, run on a baseline DataLoader and on fastload."""
