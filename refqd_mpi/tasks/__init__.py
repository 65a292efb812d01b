"""Task definitions: sizes and descriptors that are known at once, and dynamics built on demand."""
