uv pip install -q --python /usr/bin/python3 --target vendor --index https://pypi.test/private/simple --default-index https://pypi.test/simple billing -r requirements.txt
