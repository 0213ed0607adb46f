"""Checks and copies for an auditor: verification, bundles and backups."""
