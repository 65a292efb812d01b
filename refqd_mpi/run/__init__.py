"""Drives any algorithm: its folder, checkpoints, metrics and progress."""
