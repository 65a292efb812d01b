_target_: refqd_mpi.algorithms.map_elites.emitters.dqn.RefDQNSettings
name: V-Ref-DQN-ME
