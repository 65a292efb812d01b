"""The commands: parse, validate, wire the parts together, and print."""
