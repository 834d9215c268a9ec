"""Trains and runs a causal model of `transformers`, for every recipe that has one."""
