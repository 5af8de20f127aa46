"""Techniques on a real model. Each file uses only the API of docs/python.md, so you can copy it out and change it."""
