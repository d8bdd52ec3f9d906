"""Texts and conversations to tokens and labels."""
