"""What a task extends or uses: the module, the data module, the trained model, optimisers and schedules."""
