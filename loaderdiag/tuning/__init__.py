"""Trying settings on the user's own program, and leaving it as it was."""
