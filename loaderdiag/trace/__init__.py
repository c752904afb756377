"""Raw facts about a run, as plain data."""
