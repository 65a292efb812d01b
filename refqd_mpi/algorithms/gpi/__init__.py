"""GPI-PD and GPI-LS: one network for all linear preferences among several objectives.

Alegre, Bazzan, Roijers, Nowé and da Silva, "Sample-Efficient Multi-Objective Learning via
Generalized Policy Improvement Prioritization" (AAMAS 2023).
"""
