s3 /acme/reports/notes.txt -X PUT --data-binary @notes.txt
