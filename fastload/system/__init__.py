"""Operating system interfaces: resource limits, file fingerprints, memfd and threads."""
