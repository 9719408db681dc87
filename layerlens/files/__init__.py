"""Reading and writing any file: atomic writes, checksums, arrays and tensors, errors that name the file."""
