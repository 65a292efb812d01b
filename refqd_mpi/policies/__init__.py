"""Networks, and their weights as flat vectors."""
