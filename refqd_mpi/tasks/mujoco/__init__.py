"""Tasks on MuJoCo's physics, whose functions are the same JAX code on MJX and on MuJoCo in C.

MuJoCo is that of Todorov, Erez and Tassa, "MuJoCo: A physics engine for model-based control"
(IROS 2012). Importing it takes time, so these modules do that only once a model is needed.
"""
