defaults: [V-Ref-PGA-ME, _self_]
name: V-Ref-PGA-ME-G
repertoire_type: GPU
