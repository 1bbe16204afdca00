"""Conversations: the forms that they come in, their template, and their tokens."""
