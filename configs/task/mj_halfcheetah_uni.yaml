_target_: refqd_mpi.tasks.mujoco.built_in.Locomotion
name: mj_halfcheetah_uni
robot: halfcheetah
offset_per_step: 3.6
