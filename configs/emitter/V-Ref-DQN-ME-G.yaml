defaults: [V-Ref-DQN-ME, _self_]
name: V-Ref-DQN-ME-G
repertoire_type: GPU
