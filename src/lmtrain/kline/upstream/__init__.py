"""Upstream Kronos's own formats: its model folders and its fine-tuning YAML."""
