"""Language models: a Transformer, causal or masked, and Mixture-of-Recursions."""
