"""Clocks, streams, events and batch traversal."""
