"""Everything that trains a run. Start reading at `train.py`."""
