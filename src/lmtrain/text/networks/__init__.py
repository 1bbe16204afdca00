"""The text networks in plain torch, those that transformers runs for us, and ways to start and adapt them."""
