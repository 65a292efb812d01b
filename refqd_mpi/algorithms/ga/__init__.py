"""A mutation-only genetic algorithm with truncation selection, for recurrent agents.

Le Clei and Bellec, "Neuroevolution of Recurrent Architectures on Control Tasks" (GECCO 2022
Companion), and "Generative Adversarial Neuroevolution for Control Behaviour Imitation" (the same).
"""
