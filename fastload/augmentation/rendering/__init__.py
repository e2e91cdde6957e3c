"""Executes plans on the CPU or with Triton. Nothing in this package draws a random number."""
