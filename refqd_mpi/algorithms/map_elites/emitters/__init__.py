"""Emitters choose parents and operators. A new one is a file here and one in configs/emitter."""
