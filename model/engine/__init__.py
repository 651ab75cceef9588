"""Serves requests: schedules them through the cache, runs the model's steps and samples."""
