rpc /agent tasks/cancel '{"id": "'"$(<notes.txt)"'"}'
