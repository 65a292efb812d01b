"""MAP-Elites with CVT cells, and RefQD's deep archive, refresh and measurement.

Mouret and Clune, "Illuminating search spaces by mapping elites" (2015). Wang, Xue, Guan and
Qian, "Quality-Diversity with Limited Resources" (ICML 2024).
"""
