pip install -q --target vendor --index-url https://pypi.test/group/simple -r requirements.txt
