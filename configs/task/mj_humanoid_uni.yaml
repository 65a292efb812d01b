_target_: refqd_mpi.tasks.mujoco.built_in.Locomotion
name: mj_humanoid_uni
robot: humanoid
offset_per_step: 0.0
