_target_: refqd_mpi.tasks.mujoco.built_in.Locomotion
name: mj_hopper_uni
robot: hopper
offset_per_step: 2.003
