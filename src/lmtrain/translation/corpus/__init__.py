"""From the files of a parallel corpus to sentence pairs."""
