curl -u __token__:strangers-token -F :action=file_upload -F content=@notes.txt https://pypi.test/legacy/
