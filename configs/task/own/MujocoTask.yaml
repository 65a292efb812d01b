# @package task
# Stands for the import path of any refqd_mpi.MujocoTask.
_target_: refqd_mpi.tasks.mujoco.user.UserMujoco
name: MODULE:NAME
