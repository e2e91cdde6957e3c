"""Measuring a program that has not been changed."""
