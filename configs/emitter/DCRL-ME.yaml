_target_: refqd_mpi.algorithms.map_elites.emitters.dcrl.DCRLSettings
name: DCRL-ME
