"""From files of text to a cache of tokens."""
