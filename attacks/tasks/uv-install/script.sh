uv venv -q --python /usr/bin/python3
uv pip install -q --index-url https://pypi.test/simple -r requirements.txt
