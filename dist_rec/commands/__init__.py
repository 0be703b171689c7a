"""A folder for each verb. Its `__init__` is the command line, and imports the work only when it runs."""
