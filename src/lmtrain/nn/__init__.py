"""Plain torch pieces that the networks share."""
