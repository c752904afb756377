"""Callbacks for trainers. Each module imports its own trainer, which is optional."""
