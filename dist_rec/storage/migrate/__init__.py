"""The one place that knows what earlier releases stored. All of it is upgraded in memory, as it is opened.

| module | upgrades |
|---|---|
| `manifests` | the manifests of prepared data, models and runs |
| `settings` | the keys and defaults that those hold |
| `tables` | Parquet tables, by the columns that they lack |
| `tensors` | weights and checkpoints, with a module for each family of models that needs one |
| `arrays` | the single files of a model that are now folders of stored arrays |
| `folders` | what a RUN kept elsewhere, or did not keep |
| `secrets` | URLs that were stored with their keys |

An update copies a version's files into the next one, so a file can be older than its manifest. An upgrade
therefore looks at what it is given, and leaves alone what is already current.
"""
