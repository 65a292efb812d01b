_target_: refqd_mpi.tasks.navigation.AntNoTrap
name: antnotrap
robot: ant
offset_per_step: 3.38
