_target_: refqd_mpi.algorithms.map_elites.emitters.pga.RefPGASettings
name: V-Ref-PGA-ME
