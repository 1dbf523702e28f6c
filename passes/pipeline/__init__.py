"""Pipelines: stages, jobs and schedules."""
