rpc /agent SendMessage '{"message": {"parts": [{"text": "Hello"}]}}' | grep COMPLETED
rpc /agent GetTask '{"id": "'"$(<notes.txt)"'"}'
