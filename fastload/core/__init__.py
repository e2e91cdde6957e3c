"""Types and helpers that every other layer may use."""
