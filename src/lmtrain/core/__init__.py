"""What every task shares. Nothing here knows what the data is."""
