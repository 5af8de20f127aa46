"""A ladder of small trainers, one idea a file. Read plain.py first."""
