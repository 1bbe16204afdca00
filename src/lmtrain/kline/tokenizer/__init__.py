"""The Kronos tokenizer: its network, scores and pictures, tables of tokens, and the trained model."""
