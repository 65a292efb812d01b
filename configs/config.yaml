# A file in these folders names a settings class and says how it differs from that class's
# defaults. docs/settings.md lists every setting.
defaults:
  - framework: ME
  - network: null  # Follows from the task and the emitter.
  - _self_
