"""Measuring a loop while it runs."""
