"""All knowledge of what is inside a DataLoader."""
