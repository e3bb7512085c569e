"""Compares a program with eager on the user's batch."""
