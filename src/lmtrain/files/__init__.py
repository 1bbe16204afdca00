"""Finding, unpacking, reading and writing files, for every task. Nothing here knows what the data means."""
