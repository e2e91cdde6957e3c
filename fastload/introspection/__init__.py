"""Analysis of a user's dataset: what its samples depend on, and which part of loading is random."""
