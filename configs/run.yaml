# train and tune: the typed schema, then each group below, then the command line.
defaults:
  - schema
  - model: ???
  - preset: null
  - search: null
