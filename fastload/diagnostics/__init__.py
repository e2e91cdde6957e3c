"""The implementation of the `inspect`, `verify` and `profile` commands."""
