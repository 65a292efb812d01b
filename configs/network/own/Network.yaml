# @package network
# Stands for the import path of any refqd_mpi.Network.
_target_: refqd_mpi.policies.own.settings.OwnNetworkSettings
name: MODULE:NAME
