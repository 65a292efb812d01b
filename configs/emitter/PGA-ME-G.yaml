defaults: [PGA-ME, _self_]
name: PGA-ME-G
repertoire_type: GPU
