"""Texts to labels: the labelled corpus, the networks, their rival TF-IDF, and the trained classifier."""
