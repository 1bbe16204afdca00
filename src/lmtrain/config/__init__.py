"""From Hydra's output to checked, frozen settings, and what identifies a run."""
