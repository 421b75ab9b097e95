"""Stopping every rank of a KT job, with the reason, when one of them cannot go on."""
