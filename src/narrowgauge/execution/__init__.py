"""Runs models here, in a child process, on a device or on a cluster, and caches finished work."""
