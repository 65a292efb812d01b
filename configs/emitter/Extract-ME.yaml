_target_: refqd_mpi.emitters.extract.ExtractSettings
name: Extract-ME
