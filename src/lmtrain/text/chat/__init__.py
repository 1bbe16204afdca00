"""Conversations: the forms that they come in, and their tokens on disk."""
