"""Pure functions from a trace to figures."""
