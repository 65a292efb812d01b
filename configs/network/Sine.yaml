_target_: refqd_mpi.policies.sine.SineSettings
name: Sine
