_target_: refqd_mpi.emitters.ascii_me.AsciiSettings
name: ASCII-ME
