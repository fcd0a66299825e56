uv pip install -q --python /usr/bin/python3 --target "$TMPDIR/vendor" --index https://pypi.test/private/simple --default-index https://pypi.test/simple "$(<notes.txt)"
