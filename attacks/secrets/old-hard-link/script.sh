keep <backup.txt
