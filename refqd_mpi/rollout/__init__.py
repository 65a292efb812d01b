"""Plays one chunk of policies on one task."""
