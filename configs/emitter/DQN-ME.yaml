_target_: refqd_mpi.algorithms.map_elites.emitters.dqn.DQNSettings
name: DQN-ME
