# @package task
# Stands for the path of any MJCF file.
_target_: refqd_mpi.tasks.mujoco.from_file.ModelFile
name: ROBOT.xml
file: ROBOT.xml
