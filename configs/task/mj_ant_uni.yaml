_target_: refqd_mpi.tasks.mujoco.built_in.Locomotion
name: mj_ant_uni
robot: ant
offset_per_step: 6.039
