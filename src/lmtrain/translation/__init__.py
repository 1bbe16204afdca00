"""Translation: a parallel corpus in, a GRU encoder-decoder, translations out."""
