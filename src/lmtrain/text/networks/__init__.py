"""The Transformer, Mixture-of-Recursions and its routers, in plain torch."""
