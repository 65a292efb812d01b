_target_: refqd_mpi.tasks.mujoco.built_in.AntOmni
name: mj_ant_omni
robot: ant
offset_per_step: 3.039
