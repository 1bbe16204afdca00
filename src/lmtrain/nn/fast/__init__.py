"""Hand-tuned forms of common layers. Each is tested against its plain form."""
