"""Getting batches from a loader to the device."""
