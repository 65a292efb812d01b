_target_: refqd_mpi.tasks.navigation.HumanoidTrap
name: humanoidtrap
robot: humanoid
offset_per_step: 0.0
