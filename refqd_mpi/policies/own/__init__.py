"""Users' own networks."""
