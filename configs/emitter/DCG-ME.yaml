defaults: [DCRL-ME, _self_]
name: DCG-ME
proportion_injection: 0.0
proportion_actor_rollouts: 0.25
