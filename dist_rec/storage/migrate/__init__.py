"""The one place that knows what earlier releases stored. All of it is upgraded in memory, as it is opened.

| module | upgrades |
|---|---|
| `manifests` | the manifests of prepared data, models and runs |
| `tables` | Parquet tables, by the columns that they lack |
| `tensors` | weights and checkpoints, with a module for each family of models that needs one |
| `folders` | the layout of a model folder and of a RUN |

An update copies a version's files into the next one, so a file can be older than its manifest. An upgrade
therefore looks at what it is given, and leaves alone what is already current.
"""
