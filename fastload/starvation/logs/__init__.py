"""Reads the logs that training frameworks write."""
