"""Measuring a running loop without slowing or failing it."""
