"""What a first reading of llm.py can skip: flags, data, file formats, fast kernels."""
