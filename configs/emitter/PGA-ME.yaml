_target_: refqd_mpi.algorithms.map_elites.emitters.pga.PGASettings
name: PGA-ME
