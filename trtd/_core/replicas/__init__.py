"""Replicas: what a copy is, where one fits, and which one to start or retire next."""
