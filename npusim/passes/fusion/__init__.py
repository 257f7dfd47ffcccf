"""Joining ops, so that the values between them stay on chip."""
