pip install -q --target vendor -r requirements.txt
