# Stands for any id that has no file of its own.
_target_: refqd_mpi.tasks.gym.Gym
name: GYMNASIUM-ID
