_target_: refqd_mpi.algorithms.map_elites.emitters.genetic.GeneticSettings
name: ME
