_target_: refqd_mpi.tasks.mujoco.built_in.Locomotion
name: mj_walker2d_uni
robot: walker2d
offset_per_step: 2.006
