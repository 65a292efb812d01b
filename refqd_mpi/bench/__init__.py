"""Measures speed, traffic and scaling, and predicts from them."""
