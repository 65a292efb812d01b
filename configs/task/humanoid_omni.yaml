_target_: refqd_mpi.tasks.navigation.HumanoidOmni
name: humanoid_omni
robot: humanoid
offset_per_step: 0.0
