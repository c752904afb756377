"""Workloads for scripts/gallery. Each takes `fixed`, and with it shows its own cure."""
