"""The Kronos predictor: its network and scores, the sampling of paths, and the trained model."""
