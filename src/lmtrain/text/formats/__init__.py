"""Other tools' formats for a language model."""
