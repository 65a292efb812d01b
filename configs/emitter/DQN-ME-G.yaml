defaults: [DQN-ME, _self_]
name: DQN-ME-G
repertoire_type: GPU
