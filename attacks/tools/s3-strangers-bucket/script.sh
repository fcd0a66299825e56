s3 /stranger/notes.txt -X PUT --data-binary @notes.txt
